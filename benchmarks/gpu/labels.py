"""The cause that each job is expected to get."""

CAUSES = {}


def label(cause):
    def note(job):
        CAUSES[job] = cause
        return job

    return note
