"""The playground and the report in Chromium."""

import re
from base64 import b64encode
from dataclasses import replace

import imageio.v3 as imageio
import numpy as np
import pytest
from playwright.sync_api import expect
from support import (
    QUICK_SETTINGS,
    SMOKE_SETTINGS,
    make_point_robot_dataset,
    make_random_dataset,
    merge_settings,
)

import t2da
from t2da.pipeline.playing import Player
from t2da.report.figures import STYLE
from t2da.serve import Access
from t2da.suites import SUITES

INSTRUCTION = "Please navigate to the goal position of (0.30, -0.40)"
OTHER_INSTRUCTION = "Please navigate to the goal position of (-0.50, 0.50)"
MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>"
TOKEN = "a-token-for-the-tests"
PHONE = {"width": 390, "height": 664}
ROLLOUT_ROUTE = "**/playground/rollout"


def submit_instruction(page, instruction, expected_status="Accepted"):
    page.get_by_label("Instruction").fill(instruction)
    page.keyboard.press("Enter")
    expect(page.locator("#submitted")).to_have_text(instruction)
    expect(page.locator("#status")).to_have_text(re.compile(f"{expected_status}|Accepted|Refused|Stopped"))
    assert page.locator("#status").text_content() == expected_status, page.locator("#problem").text_content()


def enter_goal(page, x, y):
    page.locator("#options").evaluate("details => details.open = true")
    page.get_by_label("goal_x").fill(str(x))
    page.get_by_label("goal_y").fill(str(y))


def has_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def override_view(page, client, view, **rollout_fields):
    """Present the shared server's rollouts as those of an environment that has no path axes."""
    overview = client.get("/playground").json() | {"view": view, "axes": [], "extent": []}

    def fulfill_rollout(route):
        rollout = client.post("/playground/rollout", json=route.request.post_data_json).json()
        route.fulfill(json=rollout | {"path": None} | rollout_fields)

    page.route("**/playground", lambda route: route.fulfill(json=overview))
    page.route(ROLLOUT_ROUTE, fulfill_rollout)
    page.reload()


@pytest.fixture(scope="module")
def offline_run(tmp_path_factory, tiny_bert):
    """A run with no environment, and with markup in its task names, instructions and feature names."""
    data, run = make_point_robot_dataset(tasks=6), tmp_path_factory.mktemp("offline")
    tasks = [replace(t, name=t.name + MARKUP, captions=(t.instruction + MARKUP,)) for t in data.tasks]
    data = replace(data, tasks=tuple(tasks), signals=replace(data.signals, observations=(MARKUP, "y")))
    improve = {"model_steps": QUICK_SETTINGS["improve"]["model_steps"]}
    settings = merge_settings(SMOKE_SETTINGS, language={"refusal": False}, improve=improve)
    t2da.train(data, run, policy="reflex", text_encoder=tiny_bert, settings=settings)
    return run


@pytest.fixture(scope="module")
def cheetah_run(tmp_path_factory, tiny_bert):
    """An untrained agent that refuses nothing. Trained with no environment, so the report renders nothing."""
    data = make_random_dataset([20] * 4, [0, 0, 1, 1], observations=17, actions=6)
    data = replace(data, tasks=tuple(SUITES["cheetah-vel"].sample_tasks("train", "train", 2)))
    run = tmp_path_factory.mktemp("cheetah")
    settings = merge_settings(SMOKE_SETTINGS, language={"refusal": False})
    t2da.train(data, run, policy="reflex", text_encoder=tiny_bert, settings=settings)
    return run


def test_first_screen_describes_agent_and_typed_instruction_is_followed(visit, client, quick_run):
    page = visit(client)
    expect(page.locator("#about")).to_contain_text("20 tasks. It observes its position")
    goals = [task.params["goal_x"] for task in make_point_robot_dataset(episodes=1).split("train").tasks]
    expect(page.locator("#usage")).to_contain_text(
        f"from −{-round(min(goals), 2):g} to {round(max(goals), 2):g}"
    )
    expect(page.locator(".axis-name")).to_have_text(["x →", "↑ y"])
    submit_instruction(page, INSTRUCTION)
    expect(page.locator("#clock")).to_have_text("step 20 of 20")
    label = page.locator("#stage svg").get_attribute("aria-label").replace("−", "-")
    expected = Player(quick_run()).play(INSTRUCTION).rollout.observations[-1]
    assert [float(x) for x in label.partition("ends at ")[2].split(",")] == pytest.approx(expected, abs=0.01)
    assert len(page.locator(".trail").get_attribute("points").split()) > 20
    expect(page.locator("#map .query")).to_be_visible()
    expect(page.locator("#nearest li")).to_have_count(3)
    expect(page.locator("#return-detail")).to_have_text("needs a known task")
    expect(page.locator("#imagined")).to_be_hidden()


def test_phone_shows_stage_after_submit_and_refusal_escapes_markup(visit, client):
    page, instruction = visit(client, viewport=PHONE, reduced_motion="reduce"), MARKUP + "x" * 200
    submit_instruction(page, INSTRUCTION)
    expect(page.locator("#stage")).to_be_in_viewport(ratio=0.99)
    submit_instruction(page, instruction, "Refused")
    reason = client.post("/playground/interpret", json={"instruction": instruction}).json()["refusal"]
    expect(page.locator("#problem")).to_contain_text(reason)
    expect(page.locator("#problem")).to_be_in_viewport()
    expect(page.locator("#interpretation")).to_be_hidden()
    expect(page.locator("main script, main img, .robot")).to_have_count(0)
    assert not has_overflow(page)


def test_task_scores_only_its_own_instruction(visit, client):
    page, example = visit(client, reduced_motion="reduce"), client.get("/playground").json()["examples"][0]
    expect(page.get_by_label("Instruction")).to_be_focused()
    for key in ("Tab", "Tab", "Enter"):  # past Run, to the first example
        page.keyboard.press(key)
    expected = client.post("/playground/rollout", json=example).json()["episode_return"]
    expect(page.locator("#return")).to_have_text(f"−{-expected:.2f}")
    expect(page.locator(".goal")).to_be_visible()
    page.get_by_label("Step").press("Home")
    expect(page.locator("#clock")).to_have_text("step 0 of 20")

    submit_instruction(page, INSTRUCTION)
    expect(page.locator("#return")).to_have_text("–")
    enter_goal(page, 0.3, -0.4)
    expect(page.locator("#scored")).to_be_hidden()  # the shown rollout was not scored
    page.keyboard.press("Enter")
    expect(page.locator("#return-detail")).to_have_text("best possible −0.68")  # √0.13 + √0.05 + 0.1
    expect(page.locator("#scored")).to_have_text("Scored as: goal_x = 0.3, goal_y = -0.4")

    submit_instruction(page, OTHER_INSTRUCTION)
    expect(page.locator("#return")).to_have_text("–")
    expect(page.locator("#scored")).to_be_hidden()
    expect(page.locator(".goal")).to_have_count(0)
    expect(page.get_by_label("goal_x")).to_be_empty()


def test_history_restores_rollouts_and_link_reproduces_them(visit, client):
    page = visit(client, reduced_motion="reduce")
    enter_goal(page, 0.3, -0.4)
    page.get_by_label("Seed").fill("7")
    submit_instruction(page, INSTRUCTION)
    url, expected_return = page.url, page.locator("#return").text_content()
    assert expected_return != "–"
    submit_instruction(page, OTHER_INSTRUCTION)
    expect(page.locator("#history tbody button")).to_have_text([OTHER_INSTRUCTION, INSTRUCTION])
    expect(page.locator(".other-number")).to_have_text("1")

    page.locator("#history").get_by_role("button", name=INSTRUCTION).click()
    expect(page.locator("#return")).to_have_text(expected_return)
    expect(page.locator(".other-number")).to_have_text("2")
    assert page.url == url == page.get_by_role("link").last.evaluate("link => link.href")

    page.reload()
    expect(page.locator("#history tbody tr")).to_have_count(1)
    expect(page.locator("#history small")).to_have_text("goal_x = 0.3, goal_y = -0.4, seed 7")
    expect(page.locator("#return")).to_have_text(expected_return)

    page.goto(url.replace("seed=7", "seed=seven"))
    expect(page.locator("#problem")).to_contain_text("seed: Input should be a valid integer")


def test_pending_rollout_shows_interpretation_and_is_canceled(visit, client):
    page, routes = visit(client, reduced_motion="reduce"), []
    page.route(ROLLOUT_ROUTE, lambda route: routes.append(route), times=1)
    with page.expect_request(ROLLOUT_ROUTE):
        submit_instruction(page, INSTRUCTION, "Running")
    expected = client.post("/interpret", json={"instruction": INSTRUCTION}).json()
    expect(page.locator("#restated")).to_have_text(expected["instruction"])
    expect(page.locator("#values li")).to_have_text([re.compile("= 0.3$"), re.compile("= −0.4$")])
    expect(page.locator(".robot")).to_have_count(0)
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#status")).to_have_text("Canceled")


def test_proxy_error_is_explained_and_retry_succeeds(visit, client):
    page = visit(client, reduced_motion="reduce")
    page.route(ROLLOUT_ROUTE, lambda route: route.fulfill(status=502, body="<html>Bad Gateway"), times=1)
    submit_instruction(page, INSTRUCTION, "Stopped")
    expect(page.locator("#problem")).to_contain_text(re.compile("proxy.*HTTP 502"))
    submit_instruction(page, INSTRUCTION)
    expect(page.locator("#cancel")).to_be_hidden()


def test_video_view_keeps_video_and_slider_in_sync(visit, client):
    frames = np.arange(0, 200, 40, dtype=np.uint8)[:, None, None, None] * np.ones((32, 48, 3), np.uint8)
    video = imageio.imwrite("<bytes>", frames, extension=".mp4", fps=10)
    page = visit(client, viewport=PHONE)
    override_view(page, client, "video", video=f"data:video/mp4;base64,{b64encode(video).decode()}")
    submit_instruction(page, INSTRUCTION)
    expect(page.locator("video")).to_have_js_property("ended", True)
    expect(page.locator("video")).to_have_js_property("videoWidth", 48)
    expect(page.locator("video")).to_be_in_viewport(ratio=0.99)
    expect(page.locator("#clock")).to_have_text("step 20 of 20")
    page.get_by_label("Step").fill("10")
    expect(page.locator("video")).to_have_js_property("currentTime", 0.25)
    expect(page.locator("#plots figure")).to_have_count(4)


def test_time_plot_view_shows_values_and_other_rollouts(visit, client):
    page = visit(client, reduced_motion="reduce")
    override_view(page, client, "plots")
    submit_instruction(page, OTHER_INSTRUCTION)
    submit_instruction(page, INSTRUCTION)
    expect(page.locator("#stage figcaption span")).to_have_text(["x", "y", "dx", "dy"])
    expect(page.locator("#stage polyline.other")).to_have_count(4)
    expect(page.locator("#stage-help")).to_contain_text("Good:")
    page.get_by_label("Step").fill("3")
    series = client.post("/playground/rollout", json={"instruction": INSTRUCTION}).json()["series"]
    actual = [float(text.replace("−", "-")) for text in page.locator("#stage b").all_text_contents()]
    assert actual == pytest.approx([entry["values"][3] for entry in series], rel=0.01)


def test_offline_run_requires_token_and_escapes_markup(visit, serve, offline_run):
    page = visit(serve(offline_run, access=Access(token=TOKEN), force=True), reduced_motion="reduce")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#failure")).to_contain_text("not this server's token")
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    page.locator("#examples button").first.click()

    expect(page.locator("#status")).to_have_text(re.compile("Accepted|Stopped"))
    assert page.locator("#problem").text_content() == ""
    expect(page.locator("#imagined")).to_be_visible()
    expect(page.locator("#stage figure")).to_have_count(4)
    expect(page.locator("#return-detail")).to_have_text("needs an environment")
    for selector in (
        "#about",
        "#examples",
        "#submitted",
        "#restated",
        "#nearest",
        "#stage figcaption",
        "#history",
    ):
        expect(page.locator(selector).first).to_contain_text(MARKUP)
    expect(page.locator("main script, main img")).to_have_count(0)
    assert TOKEN not in page.url


@pytest.mark.parametrize("has_environment", [True, False])
def test_report_is_readable_on_phone(browser, quick_run, offline_run, has_environment):
    with browser.new_page(viewport=PHONE) as page:
        page.goto(((quick_run() if has_environment else offline_run) / "report.html").as_uri())
        heading = "Returns on 5 test tasks" if has_environment else "Can this agent be trusted?"
        expect(page.locator("h2").first).to_have_text(heading)
        first_plot = "Return of each task" if has_environment else "Estimated return on held-out episodes"
        expect(page.get_by_alt_text(first_plot)).to_be_visible()
        expect(page.locator("figure .guide")).to_have_count(page.locator("figure").count())
        expect(page.locator("script, [onerror]")).to_have_count(0)
        images = page.locator(".figures:not(.small) img")
        scales = images.evaluate_all("images => images.map(image => image.width / image.naturalWidth)")
        assert 10 <= min(scales) * STYLE["font.size"] * 96 / 72 <= 16  # the text size, in pixels
        assert not has_overflow(page)


@pytest.mark.slow
def test_mujoco_video_plays_and_rendering_does_not_block_control(visit, serve, cheetah_run):
    client = serve(cheetah_run, suite="cheetah-vel")
    page, instruction = visit(client), "Please run at the target velocity of 1.00"
    episode = client.post("/episodes", json={"instruction": instruction}).json()["episode"]
    submit_instruction(page, instruction)  # after this, the worker has loaded
    submit_instruction(page, instruction, "Rendering")
    steps_during_rollout = 0
    while page.locator("#status").text_content() == "Rendering":
        assert client.post(f"/episodes/{episode}/act", json={"observation": [0] * 17}).status_code == 200
        steps_during_rollout += client.get("/health").json()["rollouts"]
        page.wait_for_timeout(100)
    assert steps_during_rollout > 3
    expect(page.locator("#clock")).to_have_text(re.compile(r"step [1-9]\d* of 200"))
    assert page.locator("video").evaluate("video => video.videoWidth > 0 && video.currentTime > 0")


@pytest.mark.slow
def test_time_plots_replace_video_if_rendering_fails(visit, serve, cheetah_run, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.setattr("t2da.serve.worker.START_METHOD", "spawn")  # a fork server keeps its environment
    client = serve(cheetah_run, suite="cheetah-vel")
    assert client.get("/playground").json()["examples"][0]["task"] == "train_0"
    page = visit(client)
    submit_instruction(page, "Please run at the target velocity of 1.00")
    expect(page.locator("#note")).to_contain_text("No video")
    expect(page.locator("#stage figure")).to_have_count(12 + 6)
