"""Judges whether a server's models fit its devices when those are empty. It needs no daemon, and keeps no state."""

from dataclasses import dataclass

from llamasup.engine import Memory, ModelSet, ModelSpec
from llamasup.errors import Code, Refusal
from llamasup.policy import vram
from llamasup.policy.vram import Estimate, Fit, Verdict
from llamasup.supervisor.measurements import Measurements


@dataclass(frozen=True)
class Sizer:
    models: ModelSet
    memory: Memory
    measurements: Measurements

    @classmethod
    def with_devices_found(cls, models: ModelSet, measurements: Measurements) -> "Sizer":
        """Looks for the server's devices. It blocks, and raises LlamasupError if the server must not run."""
        return cls(models, models.find_memory(), measurements)

    def memory_of(self, model: ModelSpec) -> Memory:
        return self.memory.part(model.placement)

    def uses_a_gpu(self, model: ModelSpec) -> bool:
        return bool(self.memory_of(model).gpu_sizes)

    def is_off_device(self, model: ModelSpec) -> bool:
        """Tells whether this is a GPU server's model that runs from system RAM."""
        return bool(self.memory.gpu_sizes) and not self.uses_a_gpu(model)

    def estimate(self, model: ModelSpec) -> Estimate:
        """Asks the engine what the model needs. It blocks."""
        return model.estimate(on_gpu=self.uses_a_gpu(model))

    def judge(self, model: ModelSpec, estimate: Estimate) -> Verdict:
        """Returns the verdict on an estimate, corrected by what the model was once measured to take."""
        measured_bytes = self.measurements.bytes_of(model.fingerprint)
        return self.judge_as_it_is(model, estimate.corrected(measured_bytes) if measured_bytes else estimate)

    def judge_as_it_is(self, model: ModelSpec, estimate: Estimate) -> Verdict:
        memory = self.memory_of(model)
        # The reserve is on each of the server's devices, so a model that stays off them owes none.
        reserves = 0 if self.is_off_device(model) else max(len(memory.gpu_sizes), 1)
        reserve_bytes = reserves * self.models.reserve_bytes
        return vram.judge(estimate, memory.total_bytes(), reserve_bytes, self.models.server.max_spill)

    def refusal_for(self, model: ModelSpec, verdict: Verdict) -> Refusal | None:
        """Returns the error for a model that can never fit, or nothing for one that can."""
        if verdict.fit is not Fit.TOO_LARGE:
            return None
        where = f"{self.models.server_name} ({self.memory_of(model).description})"
        fix = "Use a smaller quant or context; `llamasup check` shows what would fit."
        return Refusal(Code.MODEL_TOO_LARGE, f"{model.name} does not fit {where}: it {verdict.text}. {fix}")
