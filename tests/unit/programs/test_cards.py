"""Which cards a program is charged on, with simulated cards and a stand-in for the list that llama.cpp prints."""

import os

import pytest

from llamasup.config.schema import CommandServer
from llamasup.llama.devices import find_gpus
from llamasup.programs import cards
from tests.rig.cards import FakeCard
from tests.rig.listing import build_with

FIRST = "0000:03:00.0"
SECOND = "0000:04:00.0"
BOTH = {"Vulkan0": ("Radeon", 16384), "Vulkan1": ("Radeon", 24576)}


@pytest.fixture
def charged_on(tmp_path, monkeypatch):
    """Gives the host a card of 16 GiB and one of 24 GiB. The function returns the keys of a program's cards."""
    FakeCard(tmp_path, 0, 16384)
    for name, value in FakeCard(tmp_path, 1, 24576).env.items():
        monkeypatch.setenv(name, value)

    def charged_on(listed, env, memory="12GiB"):
        monkeypatch.setattr(cards, "find_build", lambda *_: build_with(tmp_path, listed))
        server = CommandServer(device="gpu", command=["serve", "{port}"], model="m", memory=memory)
        return list(cards.find_memory(server, "llama-server", {"PATH": os.defpath} | env).parts)

    return charged_on


@pytest.mark.parametrize("listed", [BOTH, {}], ids=["Vulkan", "no GPU back end"])
@pytest.mark.parametrize("variable", ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"])
def test_a_program_is_charged_on_the_first_card_that_its_env_shows(charged_on, listed, variable):
    assert charged_on(listed, {}) == [FIRST]
    assert charged_on(listed, {variable: "1"}) == charged_on(listed, {variable: "1,0"}) == [SECOND]


def test_a_back_end_that_has_hidden_the_other_cards_itself_is_believed(charged_on):
    assert charged_on({"ROCm0": ("Radeon", 16384)}, {"HIP_VISIBLE_DEVICES": "1"}) == [FIRST]


def test_a_device_that_matches_no_card_of_the_kernel_keeps_the_key_that_llama_cpp_servers_have(charged_on, tmp_path):
    apu = {"Vulkan0": ("Radeon 8060S", 98304)}
    assert charged_on(apu, {"HIP_VISIBLE_DEVICES": "0"}) == list(find_gpus(build_with(tmp_path, apu)).parts)


def test_a_program_that_does_not_fit_beside_the_reserve_of_one_card_gets_them_all(charged_on):
    assert charged_on(BOTH, {}, "15GiB") == [FIRST]
    assert charged_on(BOTH, {}, "16GiB") == [FIRST, SECOND]
