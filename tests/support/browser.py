"""The console's page in headless Chromium."""

import contextlib

from playwright.sync_api import expect, sync_playwright

VIEWPORTS = {"desktop": {"width": 1400, "height": 860}, "phone": {"width": 390, "height": 780}}
TIMEOUT_MS = 60_000
_NO_BACKGROUND_NETWORK_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
# It clicks in the same task in which it reads the frame, so the person cannot move in between.
_CLICK_PERSON = """async (camera) => {
  const { canvas, frame } = (await import("/tiles.js")).tiles.get(camera);
  const getArea = ({ box }) => (box[2] - box[0]) * (box[3] - box[1]);
  const track = frame?.tracks.toSorted((a, b) => getArea(a) - getArea(b))[0];
  if (!track?.global_id) return null;
  const [left, top, right, bottom] = track.box;
  const point = canvas.getContext("2d").getTransform().transformPoint({ x: (left + right) / 2, y: (top + bottom) / 2 });
  const { x, y } = canvas.getBoundingClientRect();
  canvas.dispatchEvent(new MouseEvent("click", { clientX: x + point.x, clientY: y + point.y }));
  return (await import("/store.js")).store.selection?.global_id === track.global_id && track.global_id;
}"""
_SCROLL_AND_MEASURE = """(element) => {
  element.scrollIntoView({ block: "nearest" });
  return element.getBoundingClientRect().toJSON();
}"""

expect.set_options(timeout=TIMEOUT_MS)


@contextlib.contextmanager
def launch_browser(executable_path):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=_NO_BACKGROUND_NETWORK_FLAGS)


class ConsolePage(contextlib.AbstractContextManager):
    """On exit, it asserts that no script failed and that no request went elsewhere."""

    def __init__(self, browser, size, url, token=""):
        self.is_phone = size == "phone"
        # A new window costs Chromium a second of CPU time, so there is one for each size.
        pages = [
            page for context in browser.contexts for page in context.pages if page.viewport_size == VIEWPORTS[size]
        ]
        options = {"viewport": VIEWPORTS[size], "has_touch": self.is_phone, "timezone_id": "UTC"}
        self.page = pages[0] if pages else browser.new_page(**options)
        self.page.set_default_timeout(TIMEOUT_MS)
        self.locator = self.page.locator
        self._url = url
        self._script_errors = []
        self._requested_urls = []
        self._listeners = {
            "pageerror": lambda error: self._script_errors.append(error),
            "request": lambda request: self._requested_urls.append(request.url),
        }
        for event_name, listener in self._listeners.items():
            self.page.on(event_name, listener)
        self.page.goto(f"{url}/?token={token}")

    def __exit__(self, *_):
        self.page.goto("about:blank")
        for event_name, listener in self._listeners.items():
            self.page.remove_listener(event_name, listener)
        assert self._script_errors == []
        assert [url for url in self._requested_urls if not url.startswith((self._url, "data:"))] == []

    def get_tile(self, camera):
        return self.locator("figure", has=self.page.get_by_title(camera, exact=True))

    def get_stage(self, name):
        return self.locator("#stages li", has=self.page.get_by_text(name, exact=True))

    def open_tab(self, name):
        """On a desktop, the cameras and the map are always shown."""
        if self.is_phone or name != "cameras":
            self.locator(f'#tabs [data-tab="{name}"]').click()

    def select_site(self, site):
        self.open_tab("cameras")
        self.locator("#site").select_option(site)
        expect(self.locator("#timeline")).to_have_attribute("data-site", site)

    def go_to_time(self, text):
        self.locator("#time").fill(text)
        self.locator("#time").blur()

    def click_person(self, camera):
        """Clicks the smallest box. Returns its global ID if that selected it."""
        return self.page.evaluate(_CLICK_PERSON, camera)

    def select_person(self, site, global_id):
        """For a person who is in no picture."""
        script = "async (selection) => (await import('/store.js')).selectPerson(selection)"
        self.page.evaluate(script, {"site": site, "global_id": global_id})

    def read_frame(self, camera):
        script = "async (camera) => (await import('/tiles.js')).tiles.get(camera).frame"
        return self.page.evaluate(script, camera)

    def click_picture(self, *points):
        """In the set-up dialog, at fractions of the frame."""
        picture = self.locator("#drawing image")
        bounds = picture.evaluate(_SCROLL_AND_MEASURE)
        for x, y in points:
            self.page.mouse.click(bounds["x"] + x * bounds["width"], bounds["y"] + y * bounds["height"])
