"""Folders laid out like amdgpu's sysfs and /proc, for a card that is not there."""

from llamasup.config.units import MIB


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_text(f"{text}\n")
    draft.replace(path)


class FakeCard:
    """At 2048 MiB, the daemon takes it for the card behind llvmpipe."""

    def __init__(self, root, number=0, total_mib=2048):
        self.sys = root / "sys"
        self.proc = root / "proc"
        self.address = f"0000:0{number + 3}:00.0"
        self.env = {"LLAMASUP_SYSFS": str(self.sys), "LLAMASUP_PROCFS": str(self.proc)}
        self.folder = self.sys / "devices" / self.address
        put(self.folder / "mem_info_vram_total", total_mib * MIB)
        (self.folder / f"drm/renderD{128 + number}").mkdir(parents=True)
        for name in (f"card{number}", f"card{number}-DP-1"):
            (self.sys / "class/drm" / name).mkdir(parents=True)
            (self.sys / "class/drm" / name / "device").symlink_to(self.folder)
        self.proc.mkdir(exist_ok=True)
        self.set(used_mib=0)

    def set(self, used_mib, power="active"):
        put(self.folder / "mem_info_vram_used", used_mib * MIB)
        put(self.folder / "power/runtime_status", power)

    def hold(self, pid, vram_mib, gtt_mib=0, name="llama-server", fd=7, client=1):
        put(self.proc / f"{pid}/comm", name)
        fields = f"drm-pdev:\t{self.address}\ndrm-client-id:\t{client}\n"
        memory = f"drm-memory-vram:\t{vram_mib * 1024} KiB\ndrm-memory-gtt: \t{gtt_mib} MiB"
        put(self.proc / f"{pid}/fdinfo/{fd}", fields + memory)
