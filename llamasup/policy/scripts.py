"""Tells a script from a person, by the pauses between a client's finished answers and its next requests.

1. A person reads an answer first. So a caller that usually goes on within 3 s is a script, whenever it does so.
2. A chat front end opens a few conversations at once after each answer, for a title and the like. So after first turns,
   rule 1 holds only if none of the last five pauses was long enough for reading.
3. A person's pauses vary. So five longer pauses in a row are a script's too, if they are all alike.
"""

from llamasup.policy.gaps import Gaps

LOOP_SECONDS = 3
LOOP_CHANCE = 0.5
PAUSES_IN_A_ROW = 5
READING_SECONDS = 10

STEADY_SPREAD = 1.1  # the longest of the pauses of rule 3, as a multiple of the shortest
STEADY_SHARE_OF_A_SWAP = 0.5  # a script with longer pauses would lose the card in each of them anyway


def is_a_scripts_pause(seconds: float, earlier: Gaps, swap_cost: float, *, is_shared: bool) -> bool:
    """Tells whether a request that comes `seconds` after a finished answer is a script's.

    `is_shared` says that the `earlier` pauses are those after a client's first turns, and not of one conversation.
    """
    pauses = [seconds, *earlier.latest(PAUSES_IN_A_ROW - 1)]
    are_all_short = len(pauses) == PAUSES_IN_A_ROW and max(pauses) <= READING_SECONDS
    if is_shared and not are_all_short:
        return False
    if seconds <= LOOP_SECONDS and earlier.chance_within(LOOP_SECONDS) >= LOOP_CHANCE:
        return True
    return are_all_short and max(pauses) <= min(STEADY_SPREAD * min(pauses), STEADY_SHARE_OF_A_SWAP * swap_cost)
