"""Working memory is borrowed from the budget."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from vlm_server.prompt.claim import Budget, Claim
from vlm_server.types.errors import RequestError


def borrow(claim, size):
    with claim.borrowed(size, "part"):
        return size


def test_a_borrower_waits_for_room_until_its_request_ends():
    budget = Budget(most_bytes=100)
    leaver = Claim(budget)
    with ThreadPoolExecutor(2) as threads:
        with Claim(budget).borrowed(60):
            staying, leaving = (threads.submit(borrow, c, 50) for c in (Claim(budget), leaver))
            assert borrow(Claim(budget), 40) == 40
            assert not wait([staying, leaving], 0.1).done
            leaver.close()
            assert "has ended" in str(leaving.exception(10))
        assert staying.result(10) == 50
    assert budget.borrowed == 0


def test_held_and_borrowed_bytes_do_not_block_each_other():
    budget = Budget(most_bytes=100)
    Claim(budget).hold(60)
    with Claim(budget).borrowed(100):
        Claim(budget).hold(40)
        assert borrow(Claim(budget), 12) == 12  # nor does small work wait


def test_what_can_never_fit_is_refused():
    with pytest.raises(RequestError, match=r"part needs 101 bytes.*--max-queued-bytes"):
        borrow(Claim(Budget(most_bytes=100)), 101)


def test_of_two_uploads_that_collide_one_goes_on():
    budget = Budget(most_bytes=100)
    first, second = Claim(budget), Claim(budget)
    first.hold(50)
    second.hold(50)
    with pytest.raises(RequestError, match="try again"):
        first.hold(10)
    second.hold(40)
    assert budget.bytes == 90
