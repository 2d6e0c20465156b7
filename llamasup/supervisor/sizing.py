"""Judges whether each of a host's models would fit beside the host's `keep_loaded` models. It needs no daemon.

Any method of `Sizing` may block, since a server's devices and a model's estimate are looked up on first use.
"""

from collections.abc import Iterable
from functools import cached_property

from llamasup.engine.models import ModelSet, ModelSpec
from llamasup.errors import LlamasupError
from llamasup.policy.ledger import Charge, Need
from llamasup.policy.vram import Estimate, Verdict
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.sizer import KeptModel, Sizer, kept_beside


class Sizing:
    """Sizes models on demand, and remembers each server's devices and each model's estimate."""

    def __init__(self, model_sets: Iterable[ModelSet], measurements: Measurements) -> None:
        self.model_sets = {models.server_name: models for models in model_sets}
        self._measurements = measurements
        self._sizers: dict[str, Sizer | str] = {}  # a string says why the server is down
        self._estimates: dict[ModelSpec, Estimate] = {}

    def why_down(self, server: str) -> str | None:
        if server not in self._sizers:
            try:
                self._sizers[server] = Sizer.with_devices_found(self.model_sets[server], self._measurements)
            except LlamasupError as error:
                self._sizers[server] = str(error)
        found = self._sizers[server]
        return found if isinstance(found, str) else None

    def sizer(self, server: str) -> Sizer:
        """Returns the sizer of a server that `why_down` has found to be up."""
        found = self._sizers[server]
        assert isinstance(found, Sizer)
        return found

    def estimate(self, server: str, model: ModelSpec) -> Estimate:
        if model not in self._estimates:
            self._estimates[model] = self.sizer(server).estimate(model)
        return self._estimates[model]

    def verdict(self, server: str, model: ModelSpec) -> Verdict:
        return self.sizer(server).judge(model, self.estimate(server, model), self._kept_beside(server, model))

    def need(self, server: str, model: ModelSpec) -> Need:
        return self.sizer(server).need_of(model, self.verdict(server, model), self._kept_beside(server, model))

    def _kept_beside(self, server: str, model: ModelSpec) -> list[Charge]:
        return kept_beside(server, model, self._all_kept)

    @cached_property
    def _all_kept(self) -> list[KeptModel]:
        return [
            KeptModel(self.sizer(server), model, self.estimate(server, model))
            for server, models in self.model_sets.items()
            for model in models.kept.values()
            if not self.why_down(server)
        ]
