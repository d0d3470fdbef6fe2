"""Which hosts a launch may rent, what it says of them, and how it bids."""

import pytest

from draftpod.fleet.pricing.quote import HOURS_OF_WORK_PER_OUTBID
from draftpod.machine.catalog import card_name
from tests.fleet.conftest import on_both
from tests.fleet.stand_ins.marketplace import Machine
from tests.fleet.stand_ins.world import TRIAL_JOB_HOURS


def test_an_interruptible_pod_that_is_outbid_twice_finishes_inside_its_cap(launch, world):
    world.vast.machines = [Machine(1, "B200", 4, 20, min_bid=8)]
    world.outbids = 2
    outcome = launch(interruptible=True, max_attempts=1, tokens=4 * 10**7, json=True)
    assert (outcome.json["state"], world.causes, world.live) == ("done", ["outbid", "outbid", "done"], [])
    assert [order["price"] for order in world.vast.orders] == [8.8] * 3
    assert world.bill <= outcome.json["spent"] <= outcome.json["cap"]
    assert "interruptible" in outcome.err and "priced as outbid" in outcome.err


@pytest.mark.parametrize(("machines", "causes"), [(1, ["outbid", "outbid"]), (2, ["outbid", "done"])])
def test_a_bid_whose_container_never_starts_is_not_made_until_the_cap_is_gone(launch, world, machines, causes):
    world.vast.machines = [Machine(1, "B200", 4, 20, "silent", min_bid=8), Machine(2, "B200", 4, 21)][:machines]
    world.outbids = 1000
    launch(interruptible=True, max_attempts=2, tokens=4 * 10**7, max_cost=200)
    assert (world.causes, world.live) == (causes, [])


@pytest.mark.parametrize(("min_bid", "flag", "bid"), [(8, True, 8.8), (17.8, True, None), (8, False, None)])
def test_a_bid_is_made_only_if_asked_for_and_cheaper_with_its_restarts(launch, world, min_bid, flag, bid):
    world.vast.machines = [Machine(1, "B200", 4, 20, min_bid=min_bid)]
    assert launch(interruptible=flag, tokens=10**9, dry_run=True, json=True).json["offer"]["bid"] == bid


def test_each_expected_restart_costs_a_start(launch, world):
    world.vast.machines = [Machine(1, "B200", 4, 20, min_bid=8)]
    job = {"tokens": 10**10, "role": "generate", "dry_run": True, "json": True}
    on_demand = launch(**job).json["offer"]
    bid = launch(interruptible=True, **job).json["offer"]
    work_hours = on_demand["hours"] - on_demand["startup_hours"]
    assert bid["restarts"] == pytest.approx(work_hours / HOURS_OF_WORK_PER_OUTBID)
    assert bid["hours"] == pytest.approx(work_hours + (1 + bid["restarts"]) * on_demand["startup_hours"])
    assert bid["dollars"] == pytest.approx(8.8 * bid["hours"])


@on_both
def test_only_a_host_in_the_region_is_rented(launch, world, provider):
    market = world.markets[provider]
    market.machines = [Machine(1, "B200", 8, 10, country="US"), Machine(2, "B200", 4, 30, country="DE")]
    outcome = launch(region="fr,de")
    assert (outcome.code, [pod.machine.id for pod in world.rented]) == (0, [2])
    if provider == "runpod":
        assert market.orders[0]["dataCenterIds"] == ["DE-1"] and "a datacenter host in DE-1" in outcome.err
    else:
        assert "a community host in Somewhere, DE, 99.5% reliable" in outcome.err and "--datacenter" in outcome.err


@pytest.mark.parametrize("datacenter", [False, True])
def test_a_datacenter_host_is_not_confirmed_as_if_its_replacement_were_one(launch, world, datacenter):
    world.vast.machines = [Machine(1, "B200", 4, 20, on_vast={"hosting_type": 1})]
    plan = launch(dry_run=True, datacenter=datacenter).err
    assert "a datacenter host" in plan and ("may be on a community host" in plan) is not datacenter


def test_a_pod_that_runpod_puts_outside_the_region_is_ended_before_it_starts(launch, world):
    world.offer("runpod", "misplaced", "good")
    assert (launch(region="NO").code, world.causes) == (0, ["misplaced", "done"])
    assert world.rented[0].ended - world.rented[0].began < 60


@pytest.mark.parametrize(
    ("filters", "host"), [({}, "901"), ({"min_reliability": 0.99}, "902"), ({"datacenter": True}, "903")]
)
def test_the_filters_on_the_kind_of_host(launch, world, filters, host):
    world.vast.machines = [
        Machine(1, "B200", 4, 20, on_vast={"reliability": 0.9}),
        Machine(2, "B200", 4, 21),
        Machine(3, "B200", 4, 22, on_vast={"hosting_type": 1}),
    ]
    assert launch(dry_run=True, json=True, **filters).json["offer"]["host"] == host


@pytest.mark.parametrize(
    ("first", "wider"),
    [
        ({"region": "DE"}, {"region": "DE,NO"}),
        ({"region": "DE"}, {"region": "any"}),
        ({"min_reliability": 0.999}, {"min_reliability": 0.9}),
        ({"datacenter": True}, {"datacenter": "false"}),
    ],
)
def test_the_filters_on_hosts_hold_until_they_are_given_anew(launch, world, monkeypatch, first, wider):
    trusted = {"hosting_type": 1, "reliability": 0.9995}
    world.vast.machines = [Machine(1, "B200", 4, 20), Machine(2, "B200", 4, 30, country="DE", on_vast=trusted)]
    assert launch(trial=True, **first).code == 0
    assert launch(dry_run=True, json=True).json["offer"]["host"] == "902"
    for name, value in wider.items():
        monkeypatch.setenv(f"DRAFTPOD_{name.upper()}", str(value))
    assert launch(dry_run=True, json=True).json["offer"]["host"] == "901"


def test_a_trial_on_a_bid_prices_the_jobs_restarts(launch, world):
    world.vast.machines = [Machine(1, "B200", 4, 20, min_bid=8)]
    startup_hours = launch(interruptible=True, trial=True, dry_run=True, json=True).json["offer"]["startup_hours"]
    hours = TRIAL_JOB_HOURS * (1 + startup_hours / HOURS_OF_WORK_PER_OUTBID)
    report = launch(interruptible=True, trial=True, json=True).json["trial"]
    assert (report["job_hours"], report["job_dollars"]) == pytest.approx((hours, 8.8 * hours))


def test_a_region_is_a_list_of_country_codes(launch):
    outcome = launch(region="Europe")
    assert outcome.code == 2 and "--region" in outcome.err


def test_runpods_l40s_can_be_rented(launch, world):
    world.markets["runpod"].machines = [Machine(1, "L40S", 8, 7)]
    assert launch(role="generate", dry_run=True, json=True).json["offer"]["gpu"] == "NVIDIA L40S"


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("NVIDIA L40", "L40"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX-6000-ADA"),
        ("RTX 6000Ada", "RTX-6000-ADA"),
        ("NVIDIA RTX A6000", "RTX-A6000"),
        ("NVIDIA RTX PRO 5000 Blackwell", "RTX-PRO-5000"),
        ("Quadro RTX 6000", None),
    ],
)
def test_each_providers_spelling_names_the_same_card(name, card):
    assert card_name(name) == card
