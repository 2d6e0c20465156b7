"""Works out the preset for a new model: its server, its quant and its context. Only headers are downloaded."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llamasup.config.target import Target
from llamasup.config.text import read_text
from llamasup.config.units import show_size
from llamasup.errors import ConfigError, LlamasupError, did_you_mean, errors_in
from llamasup.fleet.plan import Plan
from llamasup.library.quants import Quant, quants_of
from llamasup.llama.catalog import Catalog, read_catalog
from llamasup.llama.gguf_header import Header, read_header
from llamasup.llama.options import Values
from llamasup.llama.spec import spec_of
from llamasup.policy.choosing import LARGEST_CONTEXT, choose_quant, count_that_fit
from llamasup.policy.vram import EstimateSource, Fit, Verdict
from llamasup.protocol.views.library import Added, QuantRow
from llamasup.setup.starter import plain_name
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.sizing import Sizing

LARGEST_SEARCH_CONTEXT = 8192  # limited because an embedding's input is computed in one batch, which takes memory

_NAME = re.compile(r"\w[\w.:+-]{0,99}")
_RANKING = 4  # the `pooling_type` in the GGUF header of a reranking model
_PROJECTOR = "clip"  # the architecture in the GGUF header of a multimodal projector
_NOT_IN_A_PRESET = re.compile(r"[;#\x00-\x1f]")


@dataclass(frozen=True)
class Proposal:
    server: str
    quant: Quant
    view: Added


class _FoundProjector(LlamasupError):
    """Reports that a file which was taken for a quant has the header of a multimodal projector."""

    def __init__(self, quant: Quant) -> None:
        source = ":".join(quant.options.values())
        fix = f"Put `mmproj = {quant.options.get('model', 'PATH')}` in the section of the model that it belongs to."
        super().__init__(f"{source} is a multimodal projector, not a model. {fix}")
        self.quant = quant


def propose(plan: Plan, source: str, name: str | None, server: str | None) -> Proposal:
    """Proposes a preset for `source` on the first server where the model fits, or raises LlamasupError.

    If `server` is given, only that server is tried. Without `name`, the preset is named after its repository or file.
    """
    if errors_in(plan.problems):
        raise ConfigError(
            errors_in(plan.problems), "nothing is added, and no file is changed. Correct these errors first."
        )
    servers = _servers_to_try(plan, server)
    quants = quants_of(source)
    name = _new_name(plan, name or _usual_name(quants[0]))
    measurements = Measurements(plan.settings.config.state_dir, may_be_private=True)
    sizing = Sizing(plan.model_sets.values(), measurements)
    with tempfile.TemporaryDirectory(prefix="llamasup-") as folder:
        notes: list[str] = []
        while True:
            try:
                trials = [_Trial(plan, sizing, each, name, quants, Path(folder)) for each in servers]
                return _first_that_fits(trials, source, quants, notes)
            except _FoundProjector as found:
                # Only its header gives such a projector away, and it would be slow to fetch every file's header first.
                quants.remove(found.quant)
                if not quants:
                    raise
                notes.append(_note_on_projector(found.quant))


def _first_that_fits(trials: list["_Trial"], source: str, quants: list[Quant], notes: list[str]) -> Proposal:
    """Returns the proposal of the first trial that has one, with `notes` added, or raises LlamasupError."""
    for trial in trials:
        proposal = trial.proposal()
        if proposal:
            proposal.view.note = " ".join(filter(None, [proposal.view.note, *notes])) or None
            return proposal
    sizes = ", ".join(f"{quant.name} ({show_size(quant.size_bytes)})" for quant in quants)
    raise LlamasupError(f"nothing of {source} fits. {' '.join(trial.why_not() for trial in trials)} It has {sizes}.")


def _note_on_projector(quant: Quant) -> str:
    file_name = next(iter(quant.files))
    return f"{file_name} is a multimodal projector, and is left out. To use it, download it and set `mmproj = PATH`."


class _Trial:
    """Finds the quant and the context that fit on one server, by asking llama.cpp to size trial presets."""

    def __init__(self, plan: Plan, sizing: Sizing, server: str, name: str, quants: list[Quant], folder: Path) -> None:
        self._settings = plan.settings
        self._sizing = sizing
        self._server = server
        self._own = plan.catalogs[server].server
        self._name = name
        self._quants = quants
        self._folder = folder
        self._text = read_text(self._own.presets)
        self._header = _header_of(quants[0], folder)
        self._last_verdict: Verdict | None = None
        self._verdict = cache(self._judge)

    def proposal(self) -> Proposal | None:
        if self._sizing.why_down(self._server):
            return None
        most_tokens = self._header.context_length or LARGEST_CONTEXT
        if self._header.values.get("pooling_type"):
            most_tokens = min(most_tokens, LARGEST_SEARCH_CONTEXT)
        chosen = choose_quant([quant.bits for quant in self._quants], self._own.device, most_tokens, self._fits)
        if not chosen:
            return None
        quant = self._quants[chosen.position]
        self._check_is_not_overridden(quant, chosen.context)
        larger = range(chosen.position + 1, len(self._quants))
        fitting = chosen.position + 1 + count_that_fit(larger, chosen.context, self._fits)
        verdict = self._verdict(*chosen)
        figures = f"{show_size(verdict.need_bytes)} of the {show_size(verdict.usable_bytes)} that it may use"
        remark = (
            f"; From `llamasup add`: {quant.name}, {show_size(quant.size_bytes)}. With this context it takes {figures}."
        )
        request_tokens = self._catalog_with(*chosen).models[self._name].context_length or chosen.context
        view = Added(
            target=str(Target(self._server, self._name)),
            source=":".join(quant.options.values()),
            quant=quant.name,
            bytes=quant.size_bytes,
            context=request_tokens,
            quants=[QuantRow(quant=q.name, bytes=q.size_bytes, fits=n < fitting) for n, q in enumerate(self._quants)],
            preset=self._section(quant.options, chosen.context, remark),
            file=str(self._own.presets),
            note=_note_on(verdict, chosen.context, request_tokens),
        )
        return Proposal(self._server, quant, view)

    def why_not(self) -> str:
        down = self._sizing.why_down(self._server)
        if down or not self._last_verdict:
            return f"{self._server} is down: {down}"
        need_bytes = self._last_verdict.estimate.asked.total
        usable_bytes = self._last_verdict.usable_bytes
        return f"On {self._server} it needs at least {show_size(need_bytes)}, and {show_size(usable_bytes)} is usable."

    def _check_is_not_overridden(self, quant: Quant, context: int) -> None:
        """Raises LlamasupError if an option that all presets share would give the new one other weights."""
        if not quant.reference:
            return  # a path goes before any other source
        text = f"{self._text}\n{self._section(quant.options, context)}"
        options = read_catalog(self._settings, self._server, text).models[self._name].preset.options
        for option in ("model", "hf-file"):
            if option in options and option not in quant.options:
                fix = f"Move it into the sections of {self._own.presets} that need it."
                raise LlamasupError(f"`{option}` is set for all presets of {self._server}, so also for this one. {fix}")

    def _fits(self, position: int, context: int) -> bool:
        return self._verdict(position, context).fit is Fit.FITS

    def _catalog_with(self, position: int, context: int) -> Catalog:
        """Returns the server's catalog as it would be with one more preset, which uses the quant at index `position`.

        The preset's context size is `context`.
        """
        section = self._section(self._quants[position].stand_in(self._folder), context)
        return read_catalog(self._settings, self._server, f"{self._text}\n{section}")

    def _judge(self, position: int, context: int) -> Verdict:
        catalog = self._catalog_with(position, context)
        model = catalog.models[self._name]
        if model.unavailable:
            raise LlamasupError(f"{self._server} could not serve it: {model.unavailable}")
        if model.header.architecture == _PROJECTOR:
            raise _FoundProjector(self._quants[position])
        self._last_verdict = self._sizing.verdict(self._server, spec_of(model, catalog.build))
        return self._last_verdict

    def _section(self, source: Values, context: int, remark: str = "") -> str:
        lines = [f"[{self._name}]", remark, *(f"{key} = {value}" for key, value in self._options(source, context))]
        return "".join(f"{line}\n" for line in lines if line)

    def _options(self, source: Values, context: int) -> Iterator[tuple[str, object]]:
        for value in source.values():
            if _NOT_IN_A_PRESET.search(value):
                raise LlamasupError(f"a preset cannot name {value!a}, which has ';', '#' or a control character.")
        yield from source.items()
        yield "c", context
        pooling = self._header.values.get("pooling_type")
        if pooling:
            yield "rerank" if pooling == _RANKING else "embeddings", "true"
            yield "b", context
            yield "ub", context


def _note_on(verdict: Verdict, preset_tokens: int, request_tokens: int) -> str | None:
    """Returns the warnings about the chosen context, or None if there are none."""
    notes = []
    if verdict.estimate.source is EstimateSource.FILE_SIZES:
        notes.append("llama-fit-params could not size it, so its context is not counted.")
    if request_tokens != preset_tokens:
        amount = "less" if request_tokens < preset_tokens else "more"
        cause = "the server's `args`, or an option for all its presets such as `parallel`"
        notes.append(f"The preset has c = {preset_tokens}, but a request gets {amount} because of {cause}.")
    return " ".join(notes) or None


def _header_of(quant: Quant, folder: Path) -> Header:
    header = read_header(Path(quant.stand_in(folder)["model"]))
    source = ":".join(quant.options.values())
    if not header.architecture:
        raise LlamasupError(f"{source} is not a GGUF model that can be read.")
    if header.architecture == _PROJECTOR:
        raise _FoundProjector(quant)
    return header


def _servers_to_try(plan: Plan, named: str | None) -> list[str]:
    """Returns the llama.cpp servers of this host on which to try a new model, in order.

    If `named` is given, that is the only one. Otherwise they are all but the standbys, with GPU servers first.
    """
    routers = plan.settings.own_servers
    if named and named not in routers:
        raise LlamasupError(f"this host has no llama.cpp server '{named[:200]}'.{did_you_mean(named, routers)}")
    usual = [name for name, server in routers.items() if not server.standby_for]
    if not (named or usual):
        raise LlamasupError("this host has no llama.cpp server to add it to, unless you name a standby with --server.")
    return [named] if named else sorted(usual, key=lambda name: routers[name].device != "gpu")


def _usual_name(quant: Quant) -> str:
    if quant.reference:
        return plain_name(quant.reference.repository.partition("/")[2])
    return plain_name(re.sub(r"-\d{5}-of-\d{5}$", "", Path(quant.options["model"]).stem))


def _new_name(plan: Plan, name: str) -> str:
    if not _NAME.fullmatch(name):
        raise LlamasupError(f"'{name[:200]}' cannot be a model's name. Use letters, digits and . : + - _")
    if name in plan.settings.config.pools or any(name in models.real_names for models in plan.model_sets.values()):
        raise LlamasupError(f"there is already a model or a pool '{name}'. Choose another name with --name.")
    return name
