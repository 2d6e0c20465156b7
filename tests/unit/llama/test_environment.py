import re

from llamasup.llama.environment import clean_environment, driver_caches
from tests.rig.manual import ROOT

UNIT = (ROOT / "units/llamasup.service.d/10-system.conf").read_text()
CACHE_FOLDERS = dict(re.findall(r"(\w+)=(%C\S+)", UNIT))


def test_the_cache_folders_that_the_unit_gives_to_drivers_are_passed_on():
    assert "__GL_SHADER_DISK_CACHE_PATH" in CACHE_FOLDERS
    assert clean_environment(CACHE_FOLDERS) | driver_caches(CACHE_FOLDERS) == CACHE_FOLDERS


def test_the_unit_adds_the_same_variables_to_fingerprints_as_in_the_first_release():
    """Otherwise an upgrade would discard every measurement and saved conversation."""
    assert clean_environment(CACHE_FOLDERS) == {
        "MESA_SHADER_CACHE_DIR": "%C/llamasup",
        "CUDA_CACHE_PATH": "%C/llamasup/cuda",
        "AMD_COMGR_CACHE_DIR": "%C/llamasup/comgr",
    }
