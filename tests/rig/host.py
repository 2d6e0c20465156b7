"""Several servers and cards of one host on a fake clock, with the sizes of a real fleet in GiB."""

from collections import Counter
from itertools import combinations

from llamasup.errors import Code
from llamasup.policy.ledger import RAM, Charge, Need
from llamasup.policy.reason import Reason, Why
from llamasup.policy.swap_state import Clearance, Phase, Seat, Server, SwapRules, Unload
from tests.rig.world import World

ROOMS = {"mi25": 15, "rx": 7, RAM: 120}
LENT = Reason(Code.GPU_LENT, "lent")


def need(**sizes):
    return Need(tuple(Charge(*each) for each in sizes.items()), {device: ROOMS[device] for device in sizes})


def total(needs):
    return sum((Counter({charge.device: charge.bytes for charge in each.charges}) for each in needs), Counter())


def fits(needs):
    return all(size <= ROOMS[device] for device, size in total(needs).items())


class Host(World):
    """Each model is named `server/model`. `needs` has what each takes."""

    def __init__(self, needs, dice=None, *, kept=(), places=None, max_wait=None, **options):
        super().__init__(dice, **options)
        self.needs = needs
        self.kept = kept
        self.evicted = []
        self.denied = set()  # by the guard
        self.servers = {}
        self._victims_for = {}
        for name in dict.fromkeys(model.partition("/")[0] for model in needs):
            rules = SwapRules(models_max=(places or {}).get(name, 1), makes_way=name == "cpu", max_wait=max_wait)
            self.servers[name] = Server(rules)
            self.at(0, lambda name=name: self._join(name))

    def _join(self, name):
        server = self.servers[name]
        own = [model for model in self.needs if model.startswith(f"{name}/")]
        cards = {model: frozenset(self.needs[model].rooms) - {RAM} for model in own}
        seats = {model: Seat(server, cards[model], model in self.kept, model not in self.kept) for model in own}
        self.scheduler.expected |= {model: self.needs[model] for model in own}
        return self.scheduler.on_seats(server, seats, self.now)

    def _vetted(self, model):
        if model in self.denied or self._meets_a_fault():
            return self.scheduler.on_denied(model, Reason("vram_busy", "busy"), self.now)
        return self.scheduler.on_cleared(model, Clearance(by_device=self.needs[model]), self.now)

    def _carry_out(self, action):
        if isinstance(action, Unload) and action.reason.code is Why.SWAP:
            assert action.model not in self.kept
            self.evicted.append(action.model)
            self._victims_for.setdefault(action.reason.text.split()[-1], []).append(action.model)
        super()._carry_out(action)

    def _counted(self, models, server):
        return [model for model in models if model.startswith(f"{server}/") and model not in self.kept]

    def _have_room(self, models):
        places = all(len(self._counted(models, name)) <= each.rules.models_max for name, each in self.servers.items())
        return places and fits(self.needs[model] for model in models)

    def _check(self):
        assert self._have_room(self.processes)
        loading = [each for each in self.scheduler.residents.values() if each.phase is Phase.LOADING]
        cards = [card for each in loading for card in self.scheduler.seat_of(each.model).cards]
        assert len(cards) == len(set(cards))
        staying = [model for model, life in self.processes.items() if life]
        wanted = {ticket.model for ticket in self.scheduler.waiting}.union(self.kept) - self.processes.keys()
        for rival, victims in self._victims_for.items():
            assert self._have_room([*staying, rival]), "the evictions were not enough"
            for victim in victims:
                others = (set(each) for size in range(len(wanted) + 1) for each in combinations(wanted, size))
                assert any(not self._have_room([*staying, victim, *{rival, *each}]) for each in others), "in vain"
                assert len(wanted) > 1 or not self._have_room([*staying, victim, rival])
        self._victims_for = {}
        for ticket in self.scheduler.waiting.heads() if self.checks_reasons else ():
            self._check_reason(ticket, self.scheduler.why(ticket, self.now))


FLEET = {
    "gpu/coder": need(mi25=9),
    "gpu/chat": need(mi25=13),
    "gpu/moe": need(mi25=10, RAM=60),
    "gpu/wide": need(mi25=11, rx=5),
    "gpu/embed": need(mi25=1),
    "small/complete": need(rx=3),
    "small/draft": need(rx=4),
    "whisper/m": need(mi25=2),
    "paint/m": need(mi25=6),
    "cpu/big": need(RAM=70),
    "cpu/rerank": need(RAM=2),
}
