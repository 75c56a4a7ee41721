"""Reserving bytes and working memory from the server's budget."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from vlm_server.prompt.budget import RequestBudget, ServerBudget
from vlm_server.types.errors import RequestError


def use_working_memory(budget, size):
    with budget.working_memory(size, "part"):
        return size


def test_work_waits_for_working_memory_until_its_request_ends():
    server_budget = ServerBudget(max_bytes=100)
    cancelled = RequestBudget(server_budget)
    with ThreadPoolExecutor(2) as threads:
        with RequestBudget(server_budget).working_memory(60):
            staying, leaving = (
                threads.submit(use_working_memory, c, 50)
                for c in (RequestBudget(server_budget), cancelled)
            )
            assert use_working_memory(RequestBudget(server_budget), 40) == 40
            assert not wait([staying, leaving], 0.1).done
            cancelled.close()
            assert "has ended" in str(leaving.exception(10))
        assert staying.result(10) == 50
    assert server_budget.working_bytes == 0


def test_reserved_bytes_and_working_memory_do_not_block_each_other():
    server_budget = ServerBudget(max_bytes=100)
    RequestBudget(server_budget).reserve_bytes(60)
    with RequestBudget(server_budget).working_memory(100):
        RequestBudget(server_budget).reserve_bytes(40)
        assert (
            use_working_memory(RequestBudget(server_budget), 12) == 12
        )  # nor does small work wait


def test_what_can_never_fit_is_refused():
    with pytest.raises(RequestError, match=r"part needs 101 bytes.*--max-queued-bytes"):
        use_working_memory(RequestBudget(ServerBudget(max_bytes=100)), 101)


def test_of_two_uploads_that_collide_one_goes_on():
    server_budget = ServerBudget(max_bytes=100)
    first, second = RequestBudget(server_budget), RequestBudget(server_budget)
    first.reserve_bytes(50)
    second.reserve_bytes(50)
    with pytest.raises(RequestError, match="try again"):
        first.reserve_bytes(10)
    second.reserve_bytes(40)
    assert server_budget.bytes == 90
