"""A user's home folder, to run `llamasup init --user` in. Its name is as awkward as a real one can be."""

import json
import shutil
import subprocess

import yaml

from tests.rig import forked
from tests.rig.daemon import LLAMASUP
from tests.rig.parts import NO_GPU, NO_RELEASES, TINY, llama_server

COMMIT = "0123456789abcdef0123456789abcdef01234567"


class Home:
    def __init__(self, parent, may_fork):
        self.may_fork = may_fork
        self.folder = parent / "Zoë's 100% home"
        self.folder.mkdir()
        self.config = self.folder / ".config/llamasup/llamasup.yaml"
        self.units = self.folder / ".config/systemd/user"
        self.hub = self.folder / ".cache/huggingface/hub"
        self.env = {"HOME": str(self.folder), "PATH": f"/usr/bin:/bin:{llama_server().parent}", **NO_GPU}
        self.env["LLAMASUP_RELEASES_URL"] = NO_RELEASES

    def run(self, *words, command=LLAMASUP):
        words = [str(word) for word in words]
        if self.may_fork and command == LLAMASUP and forked.can_have(self.env):
            return forked.run(words, self.env, timeout=170, cwd=self.folder)
        words = [*command, *words]
        return subprocess.run(words, env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=170)

    def init(self, *words):
        result = self.run("init", "--user", *words)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def refusal(self, *words):
        before = self.files()
        result = self.run("init", "--user", *words)
        assert (result.returncode, self.files()) == (1, before), result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr

    def settings(self):
        return yaml.safe_load(self.config.read_text())

    def verdicts(self):
        report = json.loads(self.run("check", "--json").stdout)
        return {f"{row['server']}/{row['model']}": row["verdict"] for row in report["models"]}

    def files(self):
        """With their contents, apart from what a GPU driver caches."""
        paths = (path for path in self.folder.rglob("*") if path.is_file() and "mesa_shader_cache" not in str(path))
        return {path: path.read_bytes() if path.stat().st_size < 2**20 else path.stat().st_mtime for path in paths}

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def add_unit(self, name, *lines):
        return self.write(self.units / name, "\n".join(["[Service]", *lines, ""]))

    def add_model(self, name):
        shutil.copy(TINY, path := self.write(name, ""))
        return path

    def add_to_hub(self, repository, name):
        """As Hugging Face's client lays it out."""
        root = self.hub / f"models--{repository.replace('/', '--')}"
        blob = self.add_model(root / "blobs" / name.replace("/", "-").removesuffix(".gguf"))
        self.write(root / "refs/main", COMMIT)
        link = root / "snapshots" / COMMIT / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blob)
        return root
