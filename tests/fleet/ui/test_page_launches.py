"""Launching and destroying from the page, and its banner of what may be billing."""

import json

import pytest
from moto.server import DomainDispatcherApplication

from draftpod.fleet.budget import Budget
from draftpod.store.open import open_store
from tests.fleet.stand_ins.marketplace import Machine
from tests.fleet.ui.conftest import PHONE, put_record, refresh, wait_until

pytestmark = pytest.mark.fleet


def launch_card(page):
    return page.locator("#processes .card", has_text="launch new")


def test_launch_and_destroy_each_wait_for_their_confirmation(page, vast, plan_a_launch):
    plan_a_launch()
    page.click("#cancel")
    page.click("#plan")
    page.locator("#confirm").wait_for()
    assert vast.orders == []
    page.click("#confirm")
    wait_until(lambda: vast.live)
    refresh(page)
    page.locator("article").get_by_text("Destroy…").click()
    page.keyboard.press("Escape")
    page.locator("article").get_by_text("Destroy…").click()
    assert (len(vast.orders), len(vast.live)) == (1, 1)
    page.click("#confirm")
    page.get_by_text("confirmed gone").wait_for()
    launch_card(page).get_by_text("`draftpod destroy` has ended this launch").wait_for()
    assert (len(vast.orders), vast.live) == (1, [])

    page.locator("article .state", has_text="destroyed").wait_for()
    assert launch_card(page).locator(".state").inner_text() == "destroyed"
    assert not any(word in page.inner_text("main") for word in ("Launched", "failed"))
    # `destroy` may have printed its last line, and not yet have exited.
    page.locator("#banner .alarm", has_text="Destroying").wait_for(state="detached")
    assert page.inner_text("#banner") == ""
    launch_card(page).get_by_text("Close").click()
    launch_card(page).wait_for(state="detached")


def test_no_machine_is_rented_above_the_price_that_the_dialog_names(page, vast, plan_a_launch):
    vast.machines.append(Machine(2, "H200", 1, 3, "gone"))
    plan_a_launch(max_cost="500")
    terms = page.inner_text(".terms")
    assert "H200 on vast, at $3.00 an hour" in terms and "at up to $3.75 an hour" in terms
    page.click("#confirm")
    launch_card(page).get_by_text("No offer could be rented").wait_for()
    page.locator("article .state", has_text="not rented").wait_for()
    assert vast.rented == [] and launch_card(page).locator(".state").inner_text() == "ended"
    assert not any(word in page.inner_text("main") for word in ("Launched", "failed", "lost"))


def test_a_raised_cap_rents_no_other_pod_and_closing_the_ui_destroys_one_that_has_not_started(
    page, ui, vast, store, plan_a_launch
):
    plan_a_launch(max_cost="100")
    page.click("#confirm")
    wait_until(lambda: vast.live)
    refresh(page)
    page.get_by_text("Raise cap…").click()
    page.fill("#new-cap", "250")
    page.click("#confirm")
    page.get_by_text("Spend up to $250.00").wait_for()
    assert "keeps its own deadline" in page.inner_text(".terms")
    page.click("#confirm")
    wait_until(lambda: json.loads(open_store(f"{store}/new").read("launch.json"))["ledger"]["cap"] == 250)
    refresh(page)
    page.get_by_text("of a $250.00 cap").wait_for()
    assert (len(vast.orders), len(vast.live)) == (1, 1)

    launch_card(page).nth(1).wait_for(state="detached")  # only the launch that took over is left
    ui.terminate()
    assert (ui.wait(60), vast.live) == (0, [])


def test_a_refused_destroy_shows_at_once_and_stays_until_the_pod_is_gone(page, ui, vast, store):
    pod = vast.rent(vast.machines[0], Budget(run=f"{store}/stuck").new_label())
    put_record(open_store(f"{store}/stuck"), pod.id)
    refusal = [403, {"success": False, "error": "locked by support"}]
    vast.interfere = lambda method, path, answer: tuple(refusal) if method == "DELETE" and refusal else answer()
    page.goto(ui.link)
    page.locator("#banner").get_by_text("Destroy…").click()
    page.click("#confirm")
    page.locator("#banner .alarm", has_text="Destroying").get_by_text("locked by support").wait_for()

    refusal[0] = 401  # which ends the tries
    warning = page.locator("#banner .alarm", has_text=f"THIS MAY STILL BE BILLING: vast {pod.id}")
    warning.wait_for()
    page.reload()
    refusal.clear()
    warning.get_by_text("Destroy…").click()
    page.click("#confirm")
    page.locator("#banner .row").first.wait_for(state="detached")
    assert vast.live == []


def test_the_banner_outlives_a_reload_on_a_phone_while_the_store_is_down(page, ui, vast, store, monkeypatch):
    def unavailable(_application, _request, start_response):
        start_response("503 Service Unavailable", [])
        return []

    known = vast.rent(vast.machines[0], "from a template")
    put_record(open_store(f"{store}/old"), known.id, price=44)
    page.set_viewport_size(PHONE)
    page.goto(ui.link)
    page.locator("#banner", has_text=f"Billing: vast {known.id} of old").wait_for()

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", unavailable)
    unseen = vast.rent(vast.machines[0], Budget(run=f"{store}/unseen").new_label())
    page.reload()
    page.get_by_text("The store cannot be read, so this may be out of date").wait_for()
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert page.evaluate("[scrollY > 0, document.documentElement.scrollWidth]") == [True, PHONE["width"]]
    for pod in known, unseen:
        box = page.locator("#banner .row", has_text=f"vast {pod.id}").bounding_box()
        assert 0 <= box["y"] < PHONE["height"] / 2
    vast.end(known)
    refresh(page)
    page.locator("#banner .row", has_text=f"vast {known.id}").wait_for(state="detached")
