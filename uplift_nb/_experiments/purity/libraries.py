"""What is known of libraries' functions, and of the methods of plain data."""

import dataclasses
import datetime
import enum
import pathlib
import random
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from uplift_nb._core.risks import CHANGING, RANDOM, STATE, UNKNOWN
from uplift_nb._core.source import module_of


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)

# A container with more nested items than this is not looked through.
MOST_ITEMS = 50_000

_ALL = ""
# By module, the functions that compute from their arguments and from files, and do nothing else.
# Of a module that stands here whole, the names that are matched further down are still left out.
_COMPUTING = {
    **dict.fromkeys(
        words(
            "numpy math cmath itertools operator collections re struct string unicodedata base64 "
            "binascii zlib hashlib json csv fnmatch glob posixpath ntpath genericpath PIL cv2 "
            "skimage scipy.signal scipy.ndimage scipy.fft scipy.special scipy.linalg "
            "scipy.interpolate scipy.io librosa keras.src.ops tensorflow.python.ops"
        ),
        _ALL,
    ),
    "builtins": "abs all any bool bytearray bytes chr complex dict divmod enumerate filter float "
    "format frozenset int isinstance iter len list map max min next open ord pow print range repr "
    "reversed round set slice sorted str sum tuple zip",
    "io": "open BytesIO StringIO TextIOWrapper",
    "time": "sleep",
    "posix": "fspath listdir",
    "nt": "fspath listdir",
    "os": "fsdecode fsencode",
    "pathlib": "Path PurePath PosixPath",
    "functools": "reduce partial",
    "copy": "copy deepcopy",
    "pickle": "load loads",
    "gzip": "open decompress",
    "wave": "open",
    "zipfile": "ZipFile",
    "h5py": "File",
    "pandas": "read_csv read_parquet read_json read_feather DataFrame Series",
    "imageio": "imread",
    "matplotlib": "imread",
    "tifffile": "imread",
    "soundfile": "read",
    "nibabel": "load",
    "pydicom": "dcmread",
    "rasterio": "open",
    "keras": "load_img img_to_array array_to_img to_categorical pad_sequences preprocess_input",
    "tensorflow": "constant convert_to_tensor_v2_with_dispatch GFile",
}
_RANDOM = re.compile(
    r"rand|shuffl|noise|dropout|choice|permut(?!e)|(?<![a-z])sampl(?!erate)|kmeans|griffinlim"
    r"|effect_spread|ransac|uuid|secrets",
    re.IGNORECASE,
)
_CLOCKS = re.compile(r"^(time|datetime)\.|timestamp$")
_EFFECTS = re.compile(
    r"sav|writ|dump|memmap|tofile|\.set(?!$|diff|xor)|show|grab|capture|variable|state_ops|summary"
    r"|lookup_ops|data_flow|ctypes|caller$",
    re.IGNORECASE,
)
OPENING = ("open", "File", "GFile", "ZipFile")
READING = re.compile(r"open|read|load|from_?file|genfromtxt|File$|glob|listdir|exists|getsize")
# These change their first argument, or the object that they are called on.
CHANGING_IN_PLACE = words(
    "append extend insert pop popitem popleft appendleft remove clear update add discard "
    "sort reverse setdefault fill put itemset partition resize byteswap copyto place "
    "putmask fill_diagonal put_along_axis next Draw rectangle circle line ellipse "
    "polylines putText fillPoly drawContours"
)
OUTPUT_KEYWORDS = ("out", "dst", "output")
# These give data of their own, which shares no memory with their arguments.
COPYING = words(
    "array copy deepcopy astype stack concatenate zeros_like ones_like empty_like "
    "full_like zeros ones empty full arange where pad take mean std sum min max tolist "
    "item flatten len int float str bool range join load open"
)
# These give a new container that holds their arguments' parts.
COLLECTING = words("list tuple dict set sorted zip enumerate reversed")
METHODS = frozenset(
    {
        name
        for kind in (np.ndarray, str, bytes, list, dict, set, int, float, re.Pattern, re.Match)
        for name in dir(kind)
        if name[0] != "_" and name not in ("tofile", "dump", "setflags", "setfield")
    }
    | words(
        # Of tensors, images, open files, paths, tables, and what the readers above give.
        "numpy convert crop rotate transform filter load getdata getchannel getbbox thumbnail "
        "paste point reduce draft enhance read readline readlines seek tell close getvalue "
        "read_bytes read_text open exists is_file with_suffix with_name joinpath glob iterdir "
        "to_numpy to_dict iterrows itertuples fillna dropna apply map unpack unpack_from "
        "digest hexdigest get_fdata readframes getnframes getframerate getnchannels popleft"
    )
)
IMMUTABLE = (
    *(int, float, complex, str, bytes, range, slice, type(None), type(...), enum.Enum, re.Pattern),
    *(pathlib.PurePath, datetime.date, datetime.timedelta, np.generic, np.dtype),
)


def path_of(function: Any) -> str:
    """Such as "numpy.random.rand". A module written in C goes by its public name."""
    owner = getattr(function, "__self__", None)
    module = module_of(function) or module_of(type(owner or function))
    if module == "builtins" and getattr(sys.modules.get("cv2"), function.__name__, 0) is function:
        module = "cv2"  # its functions name no module
    return f"{module.lstrip('_')}.{function.__name__}"


def risk_of(function: Any) -> str | None:
    """The kind of risk in calling a library's function or class."""
    if isinstance(function, type) and issubclass(function, BaseException | enum.Enum):
        return None
    path = path_of(function)
    if _RANDOM.search(path):
        return RANDOM
    name, owner = function.__name__, getattr(function, "__self__", None)
    is_listed = any(
        path.startswith(f"{module}.") and (names == _ALL or name in names.split())
        for module, names in _COMPUTING.items()
    )
    if _CLOCKS.search(path) and name != "sleep":
        return CHANGING
    if not is_listed or not (owner is None or isinstance(owner, type | type(sys))):
        return UNKNOWN
    if path.startswith("operator.") and re.match("i(?!s_|ndex|nv)|del|call", name):
        return UNKNOWN
    return STATE if _EFFECTS.search(path) else None


def risk_of_method(name: str) -> str | None:
    return None if name in METHODS else RANDOM if _RANDOM.search(name) else UNKNOWN


def is_immutable(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return all(map(is_immutable, value))
    return issubclass(kind, IMMUTABLE) or kind.__name__ in ("EagerTensor", "DType", "TensorShape")


def is_data(value: Any) -> bool:
    """Whether reading it runs nobody's code, and changes nothing."""
    kind = type(value)
    if kind in (list, tuple, set, frozenset, dict) or (issubclass(kind, tuple) and len(value)):
        return are_all(is_data, value)
    if kind in (np.ndarray, np.memmap):
        return not value.dtype.hasobject or are_all(is_data, list(value.flat))
    is_table = kind.__name__ in ("DataFrame", "Series") and module_of(kind).startswith("pandas")
    return is_table or is_immutable(value)


def are_all(test: Any, container: Any) -> bool:
    items = container.values() if isinstance(container, Mapping) else container
    # A million file names are judged by their one type.
    is_flat = all(issubclass(kind, IMMUTABLE) for kind in set(map(type, items)))
    return is_flat or (len(items) <= MOST_ITEMS and all(map(test, items)))


def is_record(value: Any) -> bool:
    """Whether it only holds attributes that were given to it as it was made."""
    is_namespace = type(value).__name__ in ("SimpleNamespace", "Namespace")
    return is_namespace or dataclasses.is_dataclass(value) or hasattr(type(value), "_fields")
