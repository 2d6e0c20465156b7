import pynvml
import pytest

from llamasup.config.units import GIB, MIB
from llamasup.llama.devices import Listed, find_gpus
from llamasup.system.amdgpu import amd_cards
from llamasup.system.memory import Ram, Reading, Usage
from llamasup.system.nvidia import nvidia_cards
from tests.rig.cards import FakeCard, put
from tests.rig.listing import build_with


@pytest.fixture
def card(tmp_path, monkeypatch):
    card = FakeCard(tmp_path, total_mib=16368)
    for name, value in card.env.items():
        monkeypatch.setenv(name, value)
    return card


def test_each_drm_client_counts_once_and_only_on_its_own_card(card, tmp_path):
    other = FakeCard(tmp_path, number=1, total_mib=8192)
    card.set(used_mib=1000)
    card.hold(42, 600, gtt_mib=20, fd=7)
    card.hold(42, 600, gtt_mib=20, fd=8)
    card.hold(42, 100, fd=9, client=2)
    other.hold(42, 5000, fd=10)
    first, second = amd_cards()
    assert first.read() == Reading(16368 * MIB, 15368 * MIB)
    assert (first.usage(), second.usage()) == ({42: Usage(700 * MIB, 20 * MIB)}, {42: Usage(5000 * MIB)})


def test_rocm_memory_is_the_larger_of_kfd_and_fdinfo(card):
    put(card.sys / "class/kfd/kfd/topology/nodes/1/properties", "simd_count 256\ndrm_render_minor 128")
    put(card.sys / "class/kfd/kfd/topology/nodes/1/gpu_id", 5123)
    put(card.sys / "class/kfd/kfd/proc/42/vram_5123", 9 * GIB)
    card.hold(42, 8192)
    assert amd_cards()[0].usage([42]) == {42: Usage(9 * GIB)}


def test_devices_are_matched_to_cards_by_size_and_an_apu_to_none(card, tmp_path):
    FakeCard(tmp_path, number=1, total_mib=512)
    devices = {"Vulkan0": ("AMD Radeon Graphics", 16896), "Vulkan1": ("MI25 (RADV VEGA10)", 16368)}
    memory = find_gpus(build_with(tmp_path, devices))
    assert isinstance(memory.sensors[0], Listed)
    assert memory.used_by({"device": "Vulkan1"}).sensors == (amd_cards()[0],)
    assert memory.used_by({"device": "none"}).description == "system RAM"


@pytest.fixture
def nvml(monkeypatch):
    """The real module, with its own structures and errors. Only the calls that need a driver are replaced."""

    def user(pid, used):
        fields = pynvml.nvmlStructToFriendlyObject(pynvml.c_nvmlProcessInfo_t(pid=pid))
        fields.usedGpuMemory = used  # None where the driver does not know
        return fields

    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByIndex": lambda index: "handle",
        "nvmlDeviceGetHandleByUUID": {"GPU-1": "handle"}.get,
        "nvmlDeviceGetUUID": lambda handle: "GPU-1",
        "nvmlDeviceGetName": lambda handle: "NVIDIA RTX",
        "nvmlDeviceGetMemoryInfo": lambda handle: pynvml.c_nvmlMemory_t(total=24 * GIB, free=20 * GIB, used=3 * GIB),
        "nvmlDeviceGetPciInfo": lambda handle: pynvml.nvmlPciInfo_t(domain=0, bus=0x0A, device=0),
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: [user(1, 2 * GIB), user(2, None)],
        "nvmlDeviceGetGraphicsRunningProcesses": lambda handle: [user(1, 2 * GIB), user(3, GIB)],
    }
    for call, replacement in calls.items():
        monkeypatch.setattr(pynvml, call, replacement)


def test_nvidia_free_memory_and_its_users(nvml, tmp_path):
    memory = find_gpus(build_with(tmp_path, {"CUDA0": ("NVIDIA RTX", 24000)}))
    assert memory.read() == Reading(24 * GIB, 20 * GIB)
    assert memory.usage() == {1: Usage(2 * GIB), 3: Usage(GIB)}


def test_a_suspended_nvidia_card_is_read_without_nvml(nvml, card, tmp_path, monkeypatch):
    memory = find_gpus(build_with(tmp_path, {"CUDA0": ("NVIDIA RTX", 24000)}))
    opened = []
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: opened.append(True))
    power = card.sys / "bus/pci/devices/0000:0a:00.0/power/runtime_status"
    put(power, "suspended")
    assert (memory.read(), memory.usage(), opened) == (Reading(24 * GIB, 24 * GIB, suspended=True), {}, [])
    put(power, "active")
    assert memory.read() == Reading(24 * GIB, 20 * GIB)


def test_an_nvml_error_is_a_lost_card(nvml, monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    (card,) = nvidia_cards()
    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert nvidia_cards() == []
    with pytest.raises(OSError, match="Driver Not Loaded"):
        card.read()


def test_ram_is_bounded_by_the_tightest_cgroup_above_us(card):
    put(card.proc / "self/cgroup", "0::/system.slice/llamasup.service")
    put(card.sys / "fs/cgroup/system.slice/llamasup.service/memory.max", "max")
    put(card.sys / "fs/cgroup/system.slice/memory.max", 100 * MIB)
    put(card.sys / "fs/cgroup/system.slice/memory.stat", f"anon {30 * MIB}\nfile {60 * MIB}")
    assert Ram().read() == Reading(100 * MIB, 70 * MIB)
