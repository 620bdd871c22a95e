"""The console in headless Chromium, at desktop and phone sizes, on `run` and on Kafka.

The tests of a runner share one site. Those that break the site come last, and the very last leaves it so.
"""

import base64
import contextlib
import csv
import os
import pty
import re
import signal
import subprocess
import tomllib
from datetime import UTC, datetime

import numpy as np
import pytest
from playwright.sync_api import expect

from monitoring.live_view.handling import MAX_UPLOAD_BYTES
from producers.simulation.source import Simulator
from producers.simulation.world import World
from schemas.image import FrameImage, decode_image
from tests.conftest import find_program
from tests.support.browser import VIEWPORTS, ConsolePage, launch_browser
from tests.support.console_site import (
    CAMERA_COUNT,
    LONG_NAME,
    NORTH,
    PROGRAM,
    SCRIPT_DEMO_SECONDS,
    TAPE_SOURCE,
    TOKEN,
    ConsoleSite,
)
from tests.support.deployment import Deployment
from tests.support.processes import Process, fetch_url, find_free_port, make_environment, wait_until
from trackcore.history.reader import History

READ_POSITIONS = "markers => markers.map(marker => marker.getAttribute('transform'))"
UPLOAD_ZEROS = """async (size) =>
  (await fetch("api/search", { method: "POST", body: new Blob([new Uint8Array(size)]) })).status"""
HALL_POINTS_PATH = "history?kind=tracks&camera=hall-b&start_time=3.5"


@pytest.fixture(scope="module")
def browser():
    with launch_browser(find_program("chromium")) as new_browser:
        yield new_browser


@pytest.fixture(scope="module", params=["run", pytest.param("kafka", marks=pytest.mark.kafka)])
def site(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("console")
    with contextlib.ExitStack() as stack:
        deployment = None
        if request.param == "kafka":
            address = os.environ.get("TRACKBUS_TEST_BOOTSTRAP") or request.getfixturevalue("server").address
            deployment = stack.enter_context(Deployment(address, directory, partitions=1, commit_interval=0.25))
        yield stack.enter_context(ConsoleSite(directory, deployment)).start()


@pytest.fixture(params=VIEWPORTS)
def console(request, browser, site):
    with ConsolePage(browser, request.param, site.url, TOKEN) as new_console:
        yield new_console


@pytest.fixture
def consoles(browser, site):
    """Both sizes at once, so that a fault is injected only once."""
    with open_consoles(browser, site.url, TOKEN) as pages:
        for page in pages:
            page.locator("#filter").fill("o")
        yield pages


@contextlib.contextmanager
def open_consoles(browser, url, token=""):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(ConsolePage(browser, size, url, token)) for size in VIEWPORTS]


def expect_status(consoles, camera, status, cause=""):
    for console in consoles:
        expect(console.get_tile(camera)).to_have_attribute("data-status", status)
        expect(console.get_tile(camera).locator(".cause")).to_contain_text(cause)


def expect_read_only_setup(console, url, camera):
    console.get_tile(camera).locator(".setup").click()
    expect(console.locator("#setup-hint")).to_contain_text("--allow-edits")
    expect(console.locator("#save")).to_be_hidden()
    assert console.page.request.put(f"{url}/api/setup?camera={camera}", data={}).status == 403


def replay_tapes(console, seconds):
    console.select_site("tapes")
    expect(console.locator("#time")).to_have_attribute("type", "number")
    console.go_to_time(str(seconds))
    expect(console.get_tile("tape-a").locator("canvas")).to_have_attribute("data-time", str(seconds))


def test_wall_with_sixteen_cameras_finds_and_enlarges_one_by_keyboard(console):
    page = console.page
    expect(console.locator("figure")).to_have_count(CAMERA_COUNT)
    expect(console.locator("figure").first.locator("canvas")).to_have_attribute("data-has-picture", "true")
    assert console.locator("canvas").first.bounding_box()["width"] > (340 if console.is_phone else 200)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    if console.is_phone:
        with page.expect_request(re.compile("api/frames")) as request:
            pass
        assert len(request.value.post_data_json["cameras"]) <= 4
    else:
        expect(console.locator("figure").last).to_be_in_viewport(ratio=0.99)
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    expect(console.locator("figure .name").nth(1)).to_be_focused()
    page.keyboard.press("/")
    page.keyboard.type("SERVER ROOM\n")
    expect(console.locator("#show-all")).to_be_visible()
    name = console.locator("figure:visible .name")
    expect(name).to_have_text(LONG_NAME)
    assert name.evaluate("element => element.scrollWidth <= element.clientWidth")
    page.keyboard.press("Escape")
    expect(console.locator("#show-all")).to_be_hidden()


def test_click_in_l1_selects_a_person_of_that_site_until_escape(console):
    console.locator("#filter").fill("north")
    expect(console.get_tile(NORTH).locator(".name")).to_have_text(NORTH)
    console.locator('#levels [data-level="1"]').click()
    expect(console.get_tile(NORTH).locator("canvas")).to_have_attribute("data-level", "1")
    with console.page.expect_request(re.compile("api/frames")) as request:
        pass
    assert [item["camera"] for item in request.value.post_data_json["cameras"]] == [NORTH]
    wait_until(lambda: console.click_person(NORTH))
    expect(console.locator("#person h2")).to_have_text(re.compile(r"Person \d+ at store$"))
    expect(console.locator("#segments b", has_text=NORTH).first).to_be_visible()
    expect(console.locator("#segments img").first).to_be_visible()
    console.page.keyboard.press("Escape")
    expect(console.locator("#person")).to_be_hidden()
    console.page.keyboard.press("2")
    expect(console.locator('#levels [data-level="2"]')).to_have_attribute("aria-pressed", "true")
    console.open_tab("cameras")
    console.locator("#filter").fill("")
    console.select_site("store-depot")
    console.open_tab("people")
    expect(console.locator("#people button").first).to_have_text(re.compile(r"store-depot/P\d+"))
    expect(console.locator("#map-site")).to_have_text("store-depot")
    expect(console.locator("#map .person").first).to_be_visible()
    first_markers = console.locator("#map .person").evaluate_all(READ_POSITIONS)
    wait_until(lambda: console.locator("#map .person").evaluate_all(READ_POSITIONS) != first_markers)


def test_replay_of_a_file_shows_its_pictures_and_each_person_once_on_the_map(console, site):
    replay_tapes(console, 10)
    source = Simulator("a", TAPE_SOURCE.format(view=0))
    frame = console.read_frame("tape-a")
    _, true_boxes = source.get_ground_truth(10)
    boxes = np.array([track["box"] for track in frame["tracks"]])
    assert len(boxes) == len(true_boxes)
    assert np.abs(boxes[:, None] - true_boxes).max(axis=2).min(axis=1).max() < 8
    picture = decode_image(base64.b64decode(frame["jpeg"]))
    errors = [np.abs(np.asarray(other.image, float) - picture).mean() for other in source.read_frames()]
    assert np.argmin(errors) == 10 * source.fps
    (masked,) = site.fetch_json("replay", {"time": 10, "cameras": [{"camera": "tape-b"}]})
    assert decode_image(base64.b64decode(masked["jpeg"]))[:, :40].max() < 10

    _, true_positions, _ = World(3, 4, 0).get_people(10)
    people = site.fetch_json("map?site=tapes&time=10")["people"]
    positions = np.array([(person["x"], person["y"]) for person in people])
    assert np.linalg.norm(positions[:, None] - true_positions, axis=2).min(axis=1).max() < 0.7
    console.open_tab("people")
    expect(console.locator("#map .person text")).to_have_text([f"P{person['global_id']}" for person in people])
    assert len(people) == len(true_positions)
    expect(console.locator("#map .coverage")).to_have_count(2)

    global_id = next(person["global_id"] for person in people if len(person["cameras"]) == 2)
    console.locator("#map .person", has_text=re.compile(f"^P{global_id}$")).press("Enter")
    expect(console.locator("#map .path")).to_have_count(1)
    expect(console.get_tile("tape-a")).to_contain_class("sees-selection")
    expect(console.locator("#segments .card").nth(1)).to_contain_text("matched by position")
    times = console.locator("#segments .card").evaluate_all("cards => cards.map(card => +card.dataset.startTime)")
    assert times == sorted(times)
    console.locator('#map .camera[aria-label="tape-b"] path').click()
    expect(console.locator("figure:visible .name")).to_have_text("tape-b")
    assert wait_until(lambda: console.click_person("tape-b"))
    expect(console.locator("#map .person.selected")).to_have_count(1)
    console.locator("#play").click()
    wait_until(lambda: console.locator("#position").evaluate("slider => slider.valueAsNumber") > 10.2)
    console.go_to_time("12")
    console.page.keyboard.press("j")
    expect(console.locator("#time")).to_have_value("7.0")
    slider = console.locator("#position")
    slider.click(position={"x": 0.75 * slider.bounding_box()["width"], "y": 10})
    assert float(console.locator("#time").input_value()) == pytest.approx(15, abs=0.5)


def test_match_in_an_uncalibrated_camera_is_marked_as_by_appearance(console, site):
    wait_until(lambda: len({row["global_id"] for row in site.fetch_json(HALL_POINTS_PATH)} - {None}) == 3)
    console.select_site("wing")
    expect(console.locator("#time")).to_have_attribute("type", "number")
    expect(console.locator("#go-live")).to_be_hidden()  # the recordings are finished
    console.go_to_time("7.5")
    expect(console.get_tile("hall-b").locator("canvas")).to_have_attribute("data-time", "2")
    assert [track["is_appearance_match"] for track in console.read_frame("hall-b")["tracks"]] == [True] * 3
    assert console.click_person("hall-b")
    expect(console.locator("#segments b")).to_have_text(["hall-a", "hall-b"])
    expect(console.locator("#segments .link")).to_have_text(["first seen", re.compile(r"appearance alone · \d+%$")])
    expect(console.locator("#segments .card").last).to_have_css("border-top-style", "dashed")


def test_replay_of_a_live_camera_shows_a_kept_picture_and_returns_to_live(console, site):
    console.select_site("store-doors")
    canvas = console.get_tile("door").locator("canvas")
    wait_until(lambda: float(console.locator("#position").get_attribute("max") or 0) > site.door_picture_second)
    iso_time = datetime.fromtimestamp(site.door_picture_second, UTC).strftime("%Y-%m-%dT%H:%M:%S")
    console.go_to_time(iso_time.removesuffix(":00"))
    expect(console.get_tile("door")).to_have_attribute("data-status", "replay")
    assert abs(float(canvas.get_attribute("data-time")) - site.door_picture_second) <= 1
    expect(canvas).to_have_attribute("data-has-picture", "true")
    console.locator("#go-live").click()
    expect(console.get_tile("door")).to_have_attribute("data-status", "live")


def test_counts_and_their_csv_equal_the_history(console, site):
    crossings = History(site.directory / "out").query("crossings", site="tapes")
    replay_tapes(console, 19)
    console.open_tab("counts")
    card = console.locator(".series", has_text="=middle · tape-a")
    expect(card.locator("svg path").first).to_have_attribute("d", re.compile("^M"))
    assert sum(map(int, re.findall(r"\d+", card.locator(".totals").inner_text()))) == len(crossings) > 0
    expect(console.locator("#csv")).to_have_attribute("href", re.compile("site=tapes"))
    with console.page.expect_download() as download:
        console.locator("#csv").click()
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [(row["line"], float(row["time"])) for row in rows] == [("'=middle", row["time"]) for row in crossings]
    (region,) = console.read_frame("tape-a")["regions"]
    assert sum(region["totals"].values()) == sum(1 for row in crossings if row["time"] < 19)
    console.select_site("store")
    console.open_tab("counts")
    expect(console.locator(".series", has_text=f"<i>floor</i> · {NORTH}")).to_contain_text(re.compile("[1-9] inside"))


def test_search_by_photo_finds_the_person_and_find_similar_lists_others(console, site):
    (frame,) = site.fetch_json("replay", {"time": 10, "cameras": [{"camera": "tape-a"}]})
    track = max(frame["tracks"], key=lambda track: track["box"][3])
    left, top, right, bottom = map(round, track["box"])
    crop = FrameImage(decode_image(base64.b64decode(frame["jpeg"]))[top:bottom, left:right]).jpeg()
    console.select_site("tapes")
    console.open_tab("search")
    console.locator("#photo").set_input_files({"name": "a.jpg", "mimeType": "image/jpeg", "buffer": b"text"})
    expect(console.locator("#search-status")).to_contain_text("is not an image")
    assert console.page.evaluate(UPLOAD_ZEROS, MAX_UPLOAD_BYTES + 1) == 413
    console.locator("#photo").set_input_files({"name": "b.jpg", "mimeType": "image/jpeg", "buffer": crop})
    label = f"tapes/P{track['global_id']}"
    expect(console.locator("#matches b").first).to_have_text(label)
    console.locator("#matches .card").first.click()
    console.locator("#similar").click()
    expect(console.locator("#matches img").first).to_be_visible()
    assert label not in console.locator("#matches b").all_inner_texts()


def test_setup_by_clicking_gives_the_text_and_saves_it_with_the_comments(console, site):
    original_text = site.path.read_text()
    console.locator("#filter").fill("yard")
    console.get_tile("yard").locator(".setup").click()
    expect(console.locator("#site-text")).to_have_value(re.compile("cameras.yard"))
    console.locator("#shapes button").evaluate_all("buttons => buttons.forEach(button => button.click())")
    console.click_picture((0.2, 0.5), (0.8, 0.5))
    line_name = f"<u>{console.page.viewport_size['width']}"
    console.locator("#shapes input").fill(line_name)
    for tool in ("zones", "ignore", "privacy"):
        console.locator(f'#tools [data-tool="{tool}"]').click()
        console.click_picture((0.05, 0.05), (0.15, 0.05), (0.1, 0.15))
        console.locator("#finish-shape").click()
    console.locator('#tools [data-tool="points"]').click()
    console.click_picture((0.2, 0.9), (0.8, 0.9), (0.7, 0.5), (0.3, 0.5))
    for index, value in enumerate([0, 0, 400, 0, 0, 400, 400, 400]):
        console.locator("#shapes .points input").nth(index).fill(str(value))
    expect(console.locator("#setup-status")).to_contain_text("fold the ground")
    for index, value in ((4, 400), (6, 0)):
        console.locator("#shapes .points input").nth(index).fill(str(value))
    expect(console.locator("#setup-status")).to_contain_text("spacing is 200")
    expect(console.locator("#drawing .grid")).to_have_attribute("d", re.compile("^M"))
    keys = tomllib.loads(console.locator("#site-text").input_value())["cameras"]["yard"]
    assert list(keys) == ["lines", "zones", "ignore", "privacy", "points"]
    assert np.allclose(keys["lines"][line_name], [(0.2, 0.5), (0.8, 0.5)], atol=0.01)
    assert site.path.read_text() == original_text
    console.locator("#save").click()
    expect(console.locator("#setup-status")).to_contain_text("Saved")
    assert keys.items() <= tomllib.loads(site.path.read_text())["cameras"]["yard"].items()
    assert re.findall("#.*", site.path.read_text()) == ["# The whole site", "# by the gate"]
    console.page.keyboard.press("Escape")
    wait_until(
        lambda: line_name in [region["name"] for region in (console.read_frame("yard") or {}).get("regions", [])]
    )


def test_setup_keeps_a_click_during_which_the_picture_is_redrawn(console):
    console.locator("#filter").fill("yard")
    console.get_tile("yard").locator(".setup").click()
    expect(console.locator("#site-text")).to_have_value(re.compile("cameras.yard"))
    console.locator('#tools [data-tool="points"]').click()
    point_count = console.locator("#shapes .points").count()
    console.locator("#drawing").hover()
    console.page.mouse.down()
    console.locator('#tools [data-tool="points"]').dispatch_event("click")  # It redraws, as a preview's response does.
    console.page.mouse.up()
    expect(console.locator("#shapes .points")).to_have_count(point_count + 1, timeout=5000)
    console.page.keyboard.press("Escape")


def test_frozen_server_foreign_origin_and_expired_token_are_told_apart(consoles, site):
    expect_status(consoles, "south", "live")
    site.server.popen.send_signal(signal.SIGSTOP)
    try:
        expect_status(consoles, "south", "stale", "no connection")
        for console in consoles:
            expect(console.locator("#notice")).to_contain_text("Disconnected")
    finally:
        site.server.popen.send_signal(signal.SIGCONT)
    expect_status(consoles, "south", "live")
    for console in consoles:
        api = console.page.request  # it sends the page's cookie
        assert api.get(f"{site.url}/api/status").status == 200
        assert api.get(f"{site.url}/api/status", headers={"Origin": "http://elsewhere.example"}).status == 403
        console.page.context.clear_cookies()
        expect(console.locator("#notice")).to_contain_text("token has expired")


def test_slow_detector_is_marked_and_no_camera_is_blamed(consoles, site):
    with site.inject_fault("slow-detect"):
        for console in consoles:
            expect(console.get_stage("detect").locator("span")).to_contain_text("too slow")
            expect(console.get_stage("detect").locator("span")).to_be_in_viewport(ratio=0.99)
            expect(console.locator('figure[data-status="offline"]')).to_have_count(0)
            expect(console.get_stage("l1")).not_to_contain_class("error")


def test_lagging_and_failed_cameras_show_their_cause(consoles, site):
    with site.inject_fault("lagging-south"):
        site.add_camera_with_wrong_password("locked")
        expect_status(consoles, "locked", "offline", "refuses the user name or password")
        site.camera.kill()
        expect_status(consoles, "door", "offline", "Connection refused")
        expect_status(consoles, "south", "stale", re.compile(r"tracks are \d+ s behind"))
        expect_status(consoles, NORTH, "live")
    answers = [site.fetch_json(path) for path in ("status", "setup?camera=door")]
    answers.append(site.fetch_json("setup/preview?camera=door", {}))
    assert "s3cret" not in str(answers) + consoles[0].page.content()


def test_stopped_stages_are_marked_and_a_restarted_server_forgets_nothing(consoles, site):
    for role in ("l2", "l1"):
        with site.stop_stage(role):
            expect_status(consoles, NORTH, "stale", f"({role}: ")
            for console in consoles:
                expect(console.get_stage(role)).to_contain_class("error")
    if not site.deployment:
        return  # the local runner's page ends with its process
    for console in consoles:
        expect(console.get_stage("detect")).to_contain_text(re.compile(r"(?<![\d.])[1-9][\d.]* frames/s"))

    # Only Kafka can tell the new server about the people, and about any camera but yard.
    site.producer.popen.send_signal(signal.SIGSTOP)
    site.server.kill()
    config_path = site.directory / "yard.toml"
    config_path.write_text('[cameras.yard]\nsource = "sim://8/0?live=1"\n')
    site.start_server("--config", config_path, "--out", site.directory / "empty")
    expect_status(consoles, "south", "offline", "its producer has not reported")
    site.producer.popen.send_signal(signal.SIGCONT)
    wait_until(lambda: site.fetch_json("frames", {"cameras": [{"camera": "yard"}]}))
    for console in consoles:
        console.select_person("wing", 1)
        expect(console.locator("#segments b")).to_have_text(["hall-a", "hall-b"])
        expect(console.locator("#segments img").first).to_be_visible()
        console.open_tab("cameras")
        console.locator("#filter").fill("yard")
        expect_read_only_setup(console, site.url, "yard")


def test_run_on_a_file_stays_and_saves_nothing_unasked(browser, tmp_path):
    site_path = tmp_path / "site.toml"
    site_path.write_text(f'[cameras.a]\nsource = "{TAPE_SOURCE.format(view=0)}"\n')
    port = find_free_port()
    flags = ["--detector=recorded", "--rescue=off", "--out", tmp_path, "--serve", "--port", port]
    with Process.start_trackbus(tmp_path, "run", "--config", site_path, *flags) as process:
        process.wait_for_log("the page stays", 300)
        for size in VIEWPORTS:
            with ConsolePage(browser, size, f"http://127.0.0.1:{port}") as console:
                expect(console.locator("#notice")).to_contain_text("Finished")
                console.go_to_time("5")
                expect(console.locator("canvas")).to_have_attribute("data-time", "5")
                expect(console.locator("canvas")).to_have_attribute("data-has-picture", "true")
                expect_read_only_setup(console, f"http://127.0.0.1:{port}", "a")
        process.stop()


def test_demo_on_a_terminal_runs_until_ctrl_c(browser, tmp_path):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*PROGRAM, "demo", "--cameras=1", "--rescue=off", f"--port={port}", f"--out={tmp_path}"]
    with contextlib.ExitStack() as stack:
        controller, terminal = (stack.enter_context(open(descriptor, "rb")) for descriptor in pty.openpty())
        environment = make_environment(FAULT_DIRECTORY=str(tmp_path))
        process = stack.enter_context(subprocess.Popen(command, stdout=terminal, env=environment))
        stack.callback(process.kill)
        wait_until(lambda: fetch_url(url) or process.poll() is not None, 300)
        consoles = stack.enter_context(open_consoles(browser, url))
        assert b"Ctrl-C stops it" in controller.readline()
        for console in consoles:
            expect(console.locator("canvas")).to_have_attribute("data-has-picture", "true")
        first_time = consoles[0].read_frame("view-1")["time"]
        wait_until(lambda: consoles[0].read_frame("view-1")["time"] > first_time + SCRIPT_DEMO_SECONDS)
        expect_status(consoles, "view-1", "live")
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0
        expect_status(consoles, "view-1", "stale", "no connection")
