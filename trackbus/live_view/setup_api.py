"""The routes with which the page draws a camera's regions and calibration points."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web
from msgspec import Struct

from monitoring.live_view.ground import GroundView
from monitoring.live_view.handling import parse_body, parse_query
from monitoring.live_view.state import LiveViewState
from monitoring.live_view.throttling import CpuBudget, ThrottledExecutor
from producers.config import CameraConfig
from producers.urls import get_url_scheme
from schemas.events import CountingRegions, Name, Point
from trackbus.calibration.url_secrets import SecretReplacer
from trackbus.live_view.site_editor import DrawnKeys, SiteEditor, format_section, validate_keys
from trackcore.errors import InvalidInputError


class _CameraQuery(Struct, forbid_unknown_fields=True):
    camera: Name


class _SetupView(Struct):
    keys: DrawnKeys
    is_in_site_file: bool
    can_save: bool


class _PreviewView(Struct):
    text: str
    grid_spacing: float  # in ground units; 0 without a calibration
    grid: list[tuple[Point, Point]]  # in pixels


class SetupApi:
    def __init__(
        self,
        state: LiveViewState,
        budget: CpuBudget,
        get_cameras: Callable[[], Mapping[str, CameraConfig]],
        site_path: Path | None,
        *,
        allows_edits: bool,
    ) -> None:
        """`get_cameras` returns the cameras whose sources this process knows."""
        self._state = state
        self._get_cameras = get_cameras
        self._editor = SiteEditor(site_path) if site_path else None
        self._allows_edits = allows_edits
        self._executor = ThrottledExecutor(budget, has_priority=True)  # it also serializes the saves

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/setup", self._get_setup),
            web.post("/api/setup/preview", self._preview_setup),
            web.put("/api/setup", self._save_setup),
        ]

    def _parse_camera(self, request: web.Request) -> str:
        camera = parse_query(request, _CameraQuery).camera
        if camera not in self._state.cameras:
            raise web.HTTPNotFound(text=f"there is no camera {camera!r}")
        return camera

    async def _get_setup(self, request: web.Request) -> web.Response:
        return await self._executor.respond_with(partial(self._create_setup, self._parse_camera(request)))

    def _create_setup(self, camera: str) -> _SetupView:
        if self._editor and (config := self._editor.read_camera(camera)):
            lines = {name: list(ends) for name, ends in config.lines.items()}
            keys = DrawnKeys(lines, config.zones, config.ignore, config.privacy, config.points)
            return _SetupView(keys, is_in_site_file=True, can_save=self._allows_edits)
        calibration = self._state.get_calibration(camera)
        regions = calibration.regions or CountingRegions()
        camera_state = self._state.cameras.get(camera)
        lines = {name: list(ends) for name, ends in regions.lines.items()}
        keys = DrawnKeys(lines, regions.zones, camera_state.ignore if camera_state else [], calibration.privacy, [])
        return _SetupView(keys, is_in_site_file=False, can_save=False)

    async def _preview_setup(self, request: web.Request) -> web.Response:
        camera = self._parse_camera(request)
        values = _get_given_values(await parse_body(request, DrawnKeys))
        return await self._executor.respond_with(partial(self._create_preview, camera, values))

    def _create_preview(self, camera: str, values: dict[str, object]) -> _PreviewView:
        matrix = validate_keys(camera, values).compute_homography()
        homography = self._state.get_calibration(camera).homography if matrix is None else matrix.ravel().tolist()
        if not (self._editor and self._editor.read_camera(camera)):
            values = {"source": self._format_source(camera)} | values
        text = format_section(camera, values)
        camera_state = self._state.cameras.get(camera)
        if homography is None or camera_state is None or camera_state.size is None:
            return _PreviewView(text, 0, [])
        return _PreviewView(text, *GroundView(tuple(homography), *camera_state.size).compute_grid())

    def _format_source(self, camera: str) -> str | None:
        """Of a camera from the command line. A variable stands for the whole of a network URL."""
        config = self._get_cameras().get(camera)
        if config is None:
            return None
        scheme = get_url_scheme(config.source)
        if scheme is None:
            return str(Path(config.source).absolute()).encode(errors="replace").decode()
        return config.source if scheme in ("sim", "webcam") else SecretReplacer().create_reference(camera, "URL", "")

    async def _save_setup(self, request: web.Request) -> web.Response:
        if not self._allows_edits:
            raise web.HTTPForbidden(text="the page changes no file unless trackbus is started with --allow-edits")
        if self._editor is None:
            raise InvalidInputError("there is no site file to save: start trackbus with --config")
        camera = self._parse_camera(request)
        values = _get_given_values(await parse_body(request, DrawnKeys))
        await self._executor.run_job(partial(self._editor.save_keys, camera, values))
        return await self._get_setup(request)


def _get_given_values(keys: DrawnKeys) -> dict[str, object]:
    """As lists and dictionaries."""
    values: dict[str, object] = msgspec.json.decode(msgspec.json.encode(keys))
    return {key: value for key, value in values.items() if value is not None}
