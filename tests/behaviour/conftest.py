import pytest
from support.behaviour import RAY_ADDRESS


def pytest_runtest_setup(item):
    if RAY_ADDRESS and item.get_closest_marker("local_only"):
        pytest.skip("needs workers on this machine")
