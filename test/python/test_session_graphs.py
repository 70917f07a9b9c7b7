"""A session on a GPU: its steps replay a graph, with the buffers in a shared arena."""

from unittest import mock

import pytest
from test_sessions import GRAPHS, ByHand, assert_alike, follow, step

import rabbet
from rabbet_runtime.sim import SimulatedDriver


@pytest.mark.parametrize(
    "name", [n if n == "growing" else pytest.param(n, marks=pytest.mark.slow) for n in GRAPHS]
)
def test_decoding_replays_a_graph_and_allocates_nothing(name):
    device = SimulatedDriver(sm_count=8)
    driver = mock.Mock(wraps=device, compute_capability=(8, 0), sm_count=8)
    with mock.patch("rabbet_runtime.cuda.nvidia.NvidiaDriver", return_value=driver):
        model = rabbet.compile(GRAPHS[name], state="auto", arch="sm_80", device=0)
        session, hand = model.session(), ByHand(name)
    follow(session, hand, 20, *[1] * 5)
    driver.reset_mock()
    for _ in range(8):
        inputs = step(1)
        assert_alike(session.run(inputs), {"y": hand.run(inputs)})
    assert driver.launch_graph.call_count == 8
    assert not (driver.launch.called or driver.allocate.called or driver.allocate_pinned.called)
    follow(session, hand, 110, 1, 1, 1, 1)  # the buffers move
