"""The survey leaves no model out, and one workload's fault does not stop the others."""

import importlib
import inspect
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

from crews import Crew, Permits
from model_bench import Size, waves_of
from survey_workloads import LEFT_OUT, SURVEY
from workloads import WORKLOADS


@pytest.mark.models
@pytest.mark.wide  # a new release of diffusers may fail it
def test_every_autoencoder_and_unet_is_run_or_left_out():
    makers = [workload.make for workload in (WORKLOADS | SURVEY).values()]
    names = [getattr(make, "class_name", "") for make in makers]
    run = {name.rpartition(".")[2] for name in names if name.startswith("diffusers.")}
    packages = [importlib.import_module(f"diffusers.models.{p}") for p in ("autoencoders", "unets")]
    classes = {name for p in packages for name, _ in inspect.getmembers(p, inspect.isclass)}
    assert classes - run - LEFT_OUT.keys() == set()
    assert WORKLOADS.keys().isdisjoint(SURVEY)


def test_waves_start_with_the_slowest_and_fit_in_memory():
    sizes = {"a": Size(1, 1), "b": Size(5, 6), "c": Size(4, 6), "d": Size(3, 1), "e": Size(2, 20)}
    assert waves_of(sizes, 2, 10) == [["b", "d"], ["c", "a"], ["e"]]


def act(name, permits):
    permits.acquire()
    if name == "dies":
        os._exit(1)
    permits.release()
    time.sleep(60 * (name == "hangs"))
    return 1 / (name != "raises")


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_crew_outlives_its_failures(tmp_path):
    names, context = ["dies", "hangs", "raises", "works"], multiprocessing.get_context("fork")
    with Crew(names, lambda: ProcessPoolExecutor(1, context)) as crew:
        assert dict(crew.at_once(2, act, Permits(tmp_path, 1))) == {"works": 1}
        assert dict(crew.in_turn(2, act, Permits(tmp_path, 1))) == {"works": 1}
    assert sorted(crew.failures) == names[:3]
