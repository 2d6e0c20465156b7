"""A server's memory names the targets that are on its devices, and no others."""

from pathlib import Path

from llamasup.engine.models import ModelSet
from llamasup.llama.build import Device
from llamasup.llama.devices import Memory
from llamasup.policy.ledger import RAM, Charge
from llamasup.policy.swap_state import Resident
from llamasup.supervisor._views import memory_view
from llamasup.supervisor.sizer import Sizer
from llamasup.system.amdgpu import AmdCard


def equal_card(address):
    return Memory((Device("Vulkan0", "Radeon RX 7900 XTX", 24, 24),), (AmdCard(Path(address)),))


def charged_on(memory, charges):
    sizer = Sizer(ModelSet("server", None, {}, 0, Memory), memory, None)
    residents = [Resident(key, 0, 0, charges=tuple(each)) for key, each in charges.items()]
    view = memory_view(sizer, None, residents)
    assert sum(view.by_target.values()) == view.models_bytes
    return view.by_target


def test_equal_cards_are_told_apart():
    charges = {"one/a": [Charge("first", 20)], "two/b": [Charge("second", 18)], "one/embed": [Charge(RAM, 1)]}
    assert charged_on(equal_card("first"), charges) == {"one/a": 20}
    assert charged_on(equal_card("second"), charges) == {"two/b": 18}


def test_shared_weights_count_once():
    weights = Charge(RAM, 10, shared_as="m.gguf")
    charges = {"cpu/a": [weights, Charge(RAM, 1)], "cpu/b": [weights, Charge(RAM, 2)]}
    assert charged_on(Memory(), charges) == {"cpu/a": 11, "cpu/b": 2}


def test_a_server_that_drains_and_the_one_that_replaces_it_have_one_name():
    assert charged_on(Memory(), {"x/m": [Charge(RAM, 1)], "x'/m": [Charge(RAM, 2)]}) == {"x/m": 3}
