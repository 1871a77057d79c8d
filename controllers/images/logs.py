"""Makes a builder's log fit for a status, by hiding the secrets that the builder could read."""

from dataclasses import replace
from functools import partial

from cachetools import LRUCache

from controllers.images.build_inputs import Inputs
from controllers.images.pods import origin_of
from kmm.rules.images.jobs import Job
from kmm.rules.secrets import hide_secrets


class LogRedactor:
    def __init__(self) -> None:
        # A failed Pod is looked at every two seconds, and a Secret of 1 MiB takes as long.
        self._redacted: LRUCache[tuple[str, str], str] = LRUCache(256)

    def guard(self, job: Job, inputs: Inputs) -> Job:
        """Return the job such that its failure quotes no secret."""
        origin = origin_of(job.pod)
        if job.stage.makes_image and (origin is None or origin.secrets != inputs.secrets):
            # The Pod may have printed values that are gone, and so cannot be looked for.
            return replace(job, redact=lambda _: f"see the log of {job.pod.metadata.name}")
        return replace(job, redact=partial(self._redact, inputs))

    def _redact(self, inputs: Inputs, log: str) -> str:
        key = (inputs.secrets, log)
        if key not in self._redacted:
            self._redacted[key] = hide_secrets(log, inputs.secret_values)
        return self._redacted[key]
