"""Which of the listed devices count, with a stand-in for llama.cpp's programs that prints what real machines do."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import pynvml
import pytest

from llamasup.config.schema import OwnedServer
from llamasup.config.units import GIB, MIB
from llamasup.engine.models import ModelSet, ModelSpec
from llamasup.llama.build import Build
from llamasup.llama.devices import Device, Listed, find_gpus, placement_of
from llamasup.llama.fit import estimate_memory
from llamasup.llama.options import Option
from llamasup.policy.ledger import used_bytes
from llamasup.policy.vram import Fit
from llamasup.supervisor._readings import read_use
from llamasup.supervisor._views import memory_view
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.sizer import Sizer
from tests.rig.cards import FakeCard, put
from tests.rig.listing import build_with

RTX = "NVIDIA GeForce RTX 3090"
CUDA_AND_VULKAN = {"CUDA0": (RTX, 24124), "Vulkan0": (RTX, 24576)}
BESIDE_AN_IGPU = {"Vulkan0": ("Intel(R) UHD Graphics 770", 47968), "Vulkan1": ("Radeon RX 5500 XT (RADV NAVI14)", 8176)}


@pytest.fixture
def nvidia(monkeypatch):
    """The real module, with the calls that need a driver replaced. Takes the free GiB of each card, or an error."""

    def install(name, *cards):
        def memory(index):
            if isinstance(cards[index], Exception):
                raise cards[index]
            return pynvml.c_nvmlMemory_t(total=24 * GIB, free=round(cards[index] * GIB))

        calls = {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetCount": lambda: len(cards),
            "nvmlDeviceGetHandleByIndex": int,
            "nvmlDeviceGetHandleByUUID": int,
            "nvmlDeviceGetUUID": str,
            "nvmlDeviceGetName": lambda index: name,
            "nvmlDeviceGetMemoryInfo": memory,
            "nvmlDeviceGetPciInfo": lambda index: pynvml.nvmlPciInfo_t(domain=0, bus=0x0A + index, device=0),
        }
        for call, replacement in calls.items():
            monkeypatch.setattr(pynvml, call, replacement)

    return install


@pytest.mark.parametrize("used", [["CUDA0"], None], ids=["asked", "guessed"])
def test_a_card_under_two_back_ends_counts_once(tmp_path, nvidia, used):
    nvidia(RTX, 20)
    memory = find_gpus(build_with(tmp_path, CUDA_AND_VULKAN, used))
    assert (memory.total_bytes(), memory.read().free_bytes) == (24124 * MIB, 20 * GIB)


def test_an_integrated_gpu_counts_only_for_a_preset_that_names_it(tmp_path):
    memory = find_gpus(build_with(tmp_path, BESIDE_AN_IGPU, ["Vulkan1"]))
    assert memory.total_bytes() == 8176 * MIB
    assert memory.used_by({"device": "Vulkan0"}).total_bytes() == 47968 * MIB


def test_equal_cards_are_told_apart_though_cuda_gives_them_different_sizes(tmp_path, nvidia):
    nvidia(RTX, 20, 3)
    memory = find_gpus(build_with(tmp_path, {"CUDA0": (RTX, 24124), "CUDA1": (RTX, 24135)}, ["CUDA0", "CUDA1"]))
    assert [memory.used_by({"device": name}).read().free_bytes for name in ("CUDA0", "CUDA1")] == [20 * GIB, 3 * GIB]


def test_a_gpu_whose_memory_nvml_cannot_read_is_read_through_llama_cpp(tmp_path, nvidia):
    nvidia("NVIDIA GB10", pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED))
    memory = find_gpus(build_with(tmp_path, {"CUDA0": ("NVIDIA GB10", 122570)}))
    assert isinstance(memory.sensors[0], Listed)
    assert memory.read().free_bytes == 122070 * MIB


@pytest.fixture(autouse=True)
def _no_card_has_been_seen(monkeypatch):
    monkeypatch.setattr("llamasup.llama.build._last_sizes", {})


def test_a_card_that_is_full_at_first_sight_has_the_size_that_nvml_gives(tmp_path, nvidia):
    nvidia(RTX, 0)
    memory = find_gpus(build_with(tmp_path, {"CUDA0": (RTX, 0), "BLAS": ("OpenBLAS", 0), "ZenDNN": ("ZenDNN", 0)}))
    assert (memory.gpu_sizes, memory.read().free_bytes) == ({"CUDA0": 24 * GIB}, 0)


@pytest.fixture
def amd(tmp_path, monkeypatch):
    """Gives the host an AMD card for each pair of VRAM and GTT in MiB, and returns their addresses."""

    def install(*sizes):
        cards = [FakeCard(tmp_path, number, vram_mib) for number, (vram_mib, _) in enumerate(sizes)]
        for card, (_, gtt_mib) in zip(cards, sizes, strict=True):
            put(card.folder / "mem_info_gtt_total", gtt_mib * MIB)
        monkeypatch.setenv("LLAMASUP_SYSFS", str(tmp_path / "sys"))
        return [card.address for card in cards]

    return install


def found(folder, devices, addresses=None):
    """Returns the key of each device, and the share of its memory that is taken to be system RAM."""
    parts = find_gpus(build_with(folder, devices, list(devices), addresses)).parts
    return [(key, round(part.ram_share, 2)) for key, part in parts.items()]


@pytest.mark.parametrize("has_addresses", [True, False])
@pytest.mark.parametrize("igpu_mib", [8202, 8156])
def test_a_card_is_not_taken_for_the_apu_of_about_its_size(tmp_path, amd, igpu_mib, has_addresses):
    card, igpu = amd((8176, 7690), (512, 7690))
    devices = {"Vulkan0": ("Renoir", igpu_mib), "Vulkan1": ("RX 5500 XT", 8176)}
    addresses = {"Vulkan0": igpu, "Vulkan1": card} if has_addresses else None
    assert found(tmp_path, devices, addresses) == [("Vulkan0 Renoir", 0.94), (card, 0)]


def test_an_apu_that_is_listed_alone_is_not_taken_for_a_hidden_card_of_about_its_size(tmp_path, amd):
    amd((8176, 7690), (512, 7690))
    assert found(tmp_path, {"Vulkan0": ("Renoir", 8202)}) == [("Vulkan0 Renoir", 0.94)]


def test_cards_of_nearly_one_size_are_told_apart_in_any_order(tmp_path, amd):
    first, second = amd((16368, 32000), (16304, 32000))
    assert found(tmp_path, {"Vulkan0": ("RX 9060 XT", 16304), "Vulkan1": ("MI25", 16368)}) == [(second, 0), (first, 0)]


def test_equal_cards_under_vulkan_are_matched_only_by_their_addresses(tmp_path, amd):
    first, second = amd((16368, 16368), (16368, 16368))
    twins = {"Vulkan0": ("MI25 (RADV VEGA10)", 16368), "Vulkan1": ("MI25 (RADV VEGA10)", 16368)}
    assert found(tmp_path, twins, {"Vulkan0": second, "Vulkan1": first}) == [(second, 0), (first, 0)]
    assert found(tmp_path, twins) == [("Vulkan0 MI25 (RADV VEGA10)", 0), ("Vulkan1 MI25 (RADV VEGA10)", 0)]
    assert found(tmp_path, {"ROCm0": ("MI25", 16368), "ROCm1": ("MI25", 16368)}) == [(first, 0), (second, 0)]


def test_the_one_of_two_equal_cards_that_a_server_sees_is_known_by_its_address(tmp_path, nvidia):
    nvidia(RTX, 20, 3)
    assert found(tmp_path, {"CUDA0": (RTX, 24124)}, {"CUDA0": "0000:0b:00.0"}) == [("1", 0)]


def test_an_nvidia_card_without_the_maker_in_its_name_is_no_twin_of_an_amd_card(tmp_path, amd, nvidia):
    (radeon,) = amd((24560, 32000))
    nvidia("Tesla P40", 20)
    devices = {"Vulkan0": ("Tesla P40", 24576), "Vulkan1": ("Radeon RX 7900 XTX (RADV NAVI31)", 24560)}
    assert found(tmp_path, devices) == [("0", 0), (radeon, 0)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Preset(ModelSpec):
    build: Build
    options: dict

    def estimate(self, *, on_gpu):
        return estimate_memory(self.build, self.options, on_gpu=on_gpu)


def verdict_of(sizer, preset):
    return sizer.judge(preset, sizer.estimate(preset))


@pytest.fixture
def on_two_cards(tmp_path):
    """Returns a sizer of two 8 GiB cards, and a preset for it. An option that is a number stands for a file of GiB."""
    build = build_with(tmp_path, {"Vulkan0": ("A card", 8192), "Vulkan1": ("A card", 8192)})
    build.options.add(Option(("--fit",), hint="[on|off]"))
    models = ModelSet("gpu", OwnedServer.model_construct(device="gpu"), {}, GIB, lambda: find_gpus(build))

    def file_of(name, size_gib):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, size_gib * GIB)
        return str(tmp_path / name)

    def make(given):
        options = {key: file_of(key, value) if isinstance(value, int) else value for key, value in given.items()}
        preset = Preset(name="a", build=build, options=options, placement=placement_of(options))
        return Sizer.with_devices_found(models, Measurements(tmp_path)), preset

    return make


@pytest.mark.parametrize(
    ("options", "may_spill"),
    [
        ({"n-cpu-moe": "0", "cpu-moe": "false", "n-cpu-ffn": "0", "tensor-split": "0,0"}, True),
        ({"n-cpu-moe": "10"}, False),
        ({"tensor-split": "0,1"}, False),
        ({"split-mode": "tensor"}, False),
        ({"split-mode": "row"}, False),
        ({"split-mode": "row", "device": "Vulkan1"}, True),
    ],
)
def test_a_spill_is_counted_on_only_where_llama_cpp_makes_one(on_two_cards, options, may_spill):
    sizer, preset = on_two_cards({"model": 1} | options)
    assert sizer.estimate(preset).may_spill == may_spill


@pytest.mark.parametrize(("file", "device"), [("model-draft", "device-draft"), ("mmproj", "mmproj-device")])
def test_a_draft_or_a_projector_on_another_card_is_held_to_that_card(on_two_cards, file, device):
    def judge(size_gib):
        sizer, preset = on_two_cards({"model": 6, "device": "Vulkan0", file: size_gib, device: "Vulkan1"})
        verdict = verdict_of(sizer, preset)
        return verdict, used_bytes(sizer.need_of(preset, verdict, []).charges)

    verdict, charged = judge(4)
    assert (verdict.fit, charged) == (Fit.FITS, {"Vulkan0 A card": 6 * GIB, "Vulkan1 A card": 4 * GIB})
    verdict, _ = judge(8)
    assert (verdict.fit, "on Vulkan1" in verdict.text) == (Fit.TOO_LARGE, True)


EMPTY_RTX_GIB = 24124 / 1024  # what NVML gives as free, while the stand-in lists 500 MiB less
CUDA_TAKES_BYTES = (500 + 128) * MIB


@pytest.fixture
def on_cuda(tmp_path, nvidia):
    """Returns a sizer of so many empty CUDA cards, and a preset whose weights have so many MiB."""

    def make(weights_mib, cards=1, options=None, **fields):
        nvidia(RTX, *[EMPTY_RTX_GIB] * cards)
        build = build_with(tmp_path, {f"CUDA{number}": (RTX, 24124) for number in range(cards)})
        models = ModelSet("gpu", OwnedServer.model_construct(device="gpu"), {}, GIB, lambda: find_gpus(build))
        (tmp_path / "model").touch()
        os.truncate(tmp_path / "model", weights_mib * MIB)
        options = {"model": str(tmp_path / "model"), **(options or {})}
        preset = Preset(name="a", build=build, options=options, placement=placement_of(options), **fields)
        return Sizer.with_devices_found(models, Measurements(tmp_path)), preset

    return make


def test_a_model_must_fit_together_with_its_cuda_context(on_cuda):
    largest_mib = 24124 - 1024 - CUDA_TAKES_BYTES // MIB
    assert verdict_of(*on_cuda(largest_mib)).fit is Fit.FITS
    assert verdict_of(*on_cuda(largest_mib + 1)).fit is Fit.TOO_LARGE


@pytest.mark.parametrize(("options", "contexts"), [({}, 2), ({"device": "CUDA1"}, 1), ({"device": "none"}, 0)])
def test_a_model_is_charged_a_cuda_context_on_each_card_that_it_uses(on_cuda, options, contexts):
    assert verdict_of(*on_cuda(100, cards=2, options=options)).need_bytes == 100 * MIB + contexts * CUDA_TAKES_BYTES


def test_a_projector_on_another_card_is_charged_a_cuda_context_there(on_cuda, tmp_path):
    options = {"device": "CUDA0", "mmproj": str(tmp_path / "model"), "mmproj-device": "CUDA1"}
    sizer, preset = on_cuda(100, cards=2, options=options)
    charged = used_bytes(sizer.need_of(preset, verdict_of(sizer, preset), []).charges)
    assert charged == dict.fromkeys("01", 100 * MIB + CUDA_TAKES_BYTES)


def test_a_declared_size_holds_the_cuda_context_already(on_cuda):
    assert verdict_of(*on_cuda(100, memory_is_declared=True)).need_bytes == 100 * MIB


def test_a_measured_size_holds_the_cuda_context_already(on_cuda, monkeypatch):
    monkeypatch.setattr(Measurements, "bytes_of", lambda self, fingerprint: 700 * MIB)
    assert verdict_of(*on_cuda(100)).need_bytes == 700 * MIB


def test_memory_that_comes_or_goes_during_a_listing_is_not_taken_for_a_cuda_context(tmp_path, nvidia):
    def process_bytes(free_gib):
        nvidia(RTX, free_gib)
        return find_gpus(build).process_bytes

    build = build_with(tmp_path, {"CUDA0": (RTX, 24124)})
    assert process_bytes(10) == 0
    assert process_bytes(EMPTY_RTX_GIB) == CUDA_TAKES_BYTES
    assert process_bytes(EMPTY_RTX_GIB - 0.25) == CUDA_TAKES_BYTES


def test_a_listing_of_a_wholly_free_card_shows_no_cuda_context_and_needs_no_more_of_the_build(nvidia):
    nvidia(RTX, 20)
    lister = SimpleNamespace(list_gpus=lambda: [Device("CUDA0", RTX, 24 * GIB, 24 * GIB)])
    memory = find_gpus(lister)
    assert memory.read().free_bytes == 20 * GIB
    assert memory.process_bytes == 0


def test_what_nvidias_driver_keeps_for_itself_is_not_shown_as_another_program(on_cuda):
    sizer, _ = on_cuda(100)
    view = memory_view(sizer, read_use(sizer.memory, {}), [])
    assert (view.total_bytes, view.others_bytes) == (24124 * MIB, 0)
