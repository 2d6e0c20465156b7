import re

from llamasup.llama.environment import clean_environment
from tests.rig.manual import ROOT


def test_the_cache_folders_that_the_unit_gives_to_drivers_reach_llama_cpp():
    unit = (ROOT / "units/llamasup.service.d/10-system.conf").read_text()
    folders = dict(re.findall(r"(\w+)=(%C\S+)", unit))
    assert "__GL_SHADER_DISK_CACHE_PATH" in folders
    assert clean_environment(folders) == folders


def test_a_driver_setting_is_passed_on_but_a_secret_with_the_same_prefix_is_not():
    settings = {"UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS": "1", "GPU_MAX_HW_QUEUES": "1", "DRI_PRIME": "1"}
    others = {"NVIDIA_API_KEY": "secret", "URL": "http://127.0.0.1", "GPU_RENTAL_TOKEN": "secret"}
    assert clean_environment(settings | others) == settings
