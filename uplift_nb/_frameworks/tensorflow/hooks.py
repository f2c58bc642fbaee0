"""Reports TensorFlow's fetches, graph calls and eager training.

A step leaves the processor's caches cold, and each call of a Python function then costs about a
microsecond. So what runs in every step makes few of them.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.ops import resource_variable_ops, script_ops

from uplift_nb._frameworks import recorded_job
from uplift_nb._frameworks.tensorflow import eager_ops, placement, python_calls
from uplift_nb._frameworks.tensorflow.distribute.strategies import Strategies
from uplift_nb._frameworks.tensorflow.graph_calls import GraphCalls
from uplift_nb._frameworks.tensorflow.tfdata import describe
from uplift_nb._frameworks.tensorflow.tfdata.feeds import Feeds
from uplift_nb._frameworks.tensorflow.tfdata.fetches import Fetches, if_eager
from uplift_nb._recorder.events import GRADIENT, UPDATE, EagerBegan, EagerWork
from uplift_nb._recorder.patching import Args, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events


def install(session: Session, patches: Patches) -> None:
    feeds = Feeds(session.faults)
    fetches = Fetches(session, feeds)
    strategies = Strategies(session, fetches)
    fetches.install(patches)
    GraphCalls(session, feeds, strategies).install(patches)
    session.faults.guard("timing under tf.distribute", strategies.install, patches)
    _hook_eager_training(session, patches)
    session.faults.guard("stage timing", _hook_stages, session, patches)


def _hook_eager_training(session: Session, patches: Patches) -> None:
    def tape_opened(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        events.emit(EagerBegan(start))
        recorded_job.note_eager_work(session, events)

    def differentiating(events: Events, args: Args, kwargs: Any) -> Args | None:
        if not tf.executing_eagerly():
            return None
        session.faults.guard("eager timing", eager_ops.sample, session, events)
        return args

    def differentiated(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        events.emit_work(EagerWork(start, end, GRADIENT))
        recorded_job.note_eager_work(session, events)

    def if_trainable(events: Events, args: Args, kwargs: Any) -> Args | None:
        return args if args[0].trainable and tf.executing_eagerly() else None

    def assigned(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        events.emit_work(EagerWork(start, end, UPDATE))
        if events.is_learning and events.run and not events.fit:
            events.run.locate(lambda: placement.locate(args[:1]))
            recorded_job.note_eager_work(session, events)

    tape, variable = tf.GradientTape, resource_variable_ops.ResourceVariable
    patches.wrap(tape, "__enter__", observer(session, tape_opened, before=if_eager))
    patches.wrap(tape, "gradient", observer(session, differentiated, before=differentiating))
    # Not its base class, whose methods TensorFlow has wrapped and copied here.
    for name in ("assign", "assign_add", "assign_sub"):
        patches.wrap(variable, name, observer(session, assigned, before=if_trainable))


def _hook_stages(session: Session, patches: Patches) -> None:
    def built(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        describe.note_origin(args[0])

    noting = observer(session, built, is_inner=True, probe="stage origins")
    patches.wrap(dataset_ops.DatasetV2, "__init__", noting)
    patches.wrap(script_ops.FuncRegistry, "__call__", python_calls.make_timer(session))
