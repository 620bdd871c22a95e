"""The names and derived IDs that users' programs and stored state depend on."""

import cv2
import numpy as np
import pytest
import typer
import yaml

from monitoring.definitions import HISTOGRAM_DEFINITIONS, METRIC_DEFINITIONS
from producers.config import CameraConfig
from schemas.codec import build_json_schema
from tests.compatibility.fixtures import INTERFACE
from tests.support.processes import ROOT
from tests.support.scenes import read_frames
from trackbus.cli.commands import app
from trackbus.config.resolution import resolve_config
from trackbus.config.settings import Settings
from trackbus.factory import create_stage


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_command_keeps_its_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    flags = {flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)}
    assert set(INTERFACE["flags"][command].split()) <= flags


def test_site_file_keeps_its_keys():
    assert set(INTERFACE["settings"].split()) <= Settings.model_fields.keys()
    assert set(INTERFACE["camera_keys"].split()) <= CameraConfig.model_fields.keys()


def test_events_keep_their_fields():
    schema = build_json_schema()
    for event_type, fields in INTERFACE["event_fields"].items():
        definition_name = schema["discriminator"]["mapping"][event_type].rpartition("/")[2]
        assert set(fields.split()) <= schema["$defs"][definition_name]["properties"].keys()


def test_metrics_keep_their_names():
    definitions = [*METRIC_DEFINITIONS.values(), *HISTOGRAM_DEFINITIONS]
    names = {definition.name for definition in definitions} | {"ready", "gpu_memory_bytes"}
    assert {name.removesuffix("_total") for name in INTERFACE["metrics"].split()} <= names


def test_alerts_keep_their_names():
    groups = yaml.safe_load((ROOT / "monitoring/alerts.yml").read_text())["groups"]
    assert set(INTERFACE["alerts"].split()) <= {rule.get("alert") for group in groups for rule in group["rules"]}


@pytest.mark.parametrize("case", INTERFACE["fingerprints"], ids=lambda case: str(case["settings"]))
def test_configuration_fingerprints_are_unchanged(case):
    """A changed fingerprint would reset every camera's tracks on upgrade."""
    settings = Settings(**{"detector": "recorded", "segmenter": "grabcut"} | case["settings"])
    for role, expected in case["fingerprints"].items():
        assert create_stage(role, resolve_config(settings, has_images=False)).fingerprint == expected


@pytest.mark.parametrize("case", INTERFACE["simulated_streams"])
def test_stream_id_of_a_configured_camera_is_unchanged(case):
    """A changed stream ID would track a resumed file twice."""
    assert read_frames({"a": CameraConfig(**case["camera"])})[0].stream == case["stream"]


def test_stream_ids_of_files_are_unchanged(tmp_path):
    (tmp_path / "sequence/det").mkdir(parents=True)
    (tmp_path / "sequence/seqinfo.ini").write_text("frameRate=10\nseqLength=2\nimWidth=64\nimHeight=48\n")
    (tmp_path / "sequence/det/det.txt").write_text("1,-1,1,2,10,20,0.9\n2,-1,2,2,10,20,0.8\n")
    (tmp_path / "images").mkdir()
    cv2.imwrite(str(tmp_path / "images/1.bmp"), np.full((48, 64, 3), 7, np.uint8))
    (tmp_path / "video").write_bytes(b"YUV4MPEG2 W64 H48 F10:1 C420\n" + (b"FRAME\n" + bytes(range(256)) * 18) * 2)
    for name, expected in INTERFACE["file_streams"].items():
        assert read_frames({"a": tmp_path / name}, recorded=name == "sequence")[0].stream == expected
