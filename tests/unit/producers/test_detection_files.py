"""Files of detections beside a recording."""

import json

import numpy as np
import pytest
from PIL import Image

from producers.config import CameraConfig
from producers.sources.base import SourceError
from schemas.events import Frame
from tests.support.scenes import create_stages, read_frames, run_stages, select_tracks, write_video
from trackbus.config.loader import ConfigurationError, load_configuration

WIDTH, HEIGHT, FRAME_COUNT = 200, 100, 10
NUMBERS = range(1, FRAME_COUNT + 1)
EXPECTED_BOXES = [[[10 + 2 * number, 20, 50 + 2 * number, 80, 0.9]] for number in NUMBERS]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    images = [np.zeros((HEIGHT, WIDTH, 3), np.uint8)] * FRAME_COUNT
    return write_video(tmp_path_factory.mktemp("video") / "clip.mp4", images, fps=10)


def get_values(number):
    left = 10 + 2 * number
    return {"n": number, "i": number - 1, "t": (number - 1) / 10, "l": left, "r": left + 40, "c": left + 20}


def write_table(path, header, row_format, numbers=NUMBERS):
    rows = [row_format.format(**get_values(number), u=(30 + 2 * number) / WIDTH) for number in numbers]
    path.write_text("\n".join([header, *rows]))
    return path


def read_recorded(source, path, **source_config):
    events = read_frames({"a": CameraConfig(source=str(source), detections=path)}, **source_config)
    return [event for event in events if isinstance(event, Frame)]


def get_rows(frame):
    return np.frombuffer(frame.recorded, "<f4").reshape(-1, 6)


def assert_expected_boxes(frames):
    np.testing.assert_allclose([get_rows(frame)[:, :5] for frame in frames], EXPECTED_BOXES, atol=1e-3)


@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        ("frame,x1,y1,x2,y2,score", "{n},{l},20,{r},80,0.9"),
        ("frame,id,x1,y1,x2,y2,conf", "{i},-1,{l},20,{r},80,0.9"),
        ("# frame x0 y0 x1 y1 p_conf", "{i} {l} 20 {r} 80 9e-1"),
        ("x_min,y_min,x_max,y_max,class_id,confidence,tracker_id,frame_number", "{l},20,{r},80,,0.9,,{n}"),
        ("Door\n\nFrame;Left (px);Top (px);Width;Height;Score", "{n};{l},0;20;40;60;90%"),
        ("frame\tcx\tcy\tw\th\tscore", "{n}\t{c}\t50\t40\t60\t0,9"),
        ("frame,x,y,w,h,score", "{n},{l},20,40,60,0.9"),
        ("frame,x,y,w,h,score", "{n},{u},0.5,0.2,0.6,0.9"),
        ("time,xmin,ymin,xmax,ymax,score", "{t},{l},20,{r},80,0.9"),
        ("filename,width,height,xmin,ymin,xmax,ymax,score", "frames/f_{i:04}.jpg,200,100,{l},20,{r},80,0.9"),
        ("frame,x1,y1,x2,y2,score,img_w,img_h", "{n},{l},40,{r},160,0.9,200,200"),
        ("video,frame,x1,y1,x2,y2,score", "clip.mp4,{n},{l},20,{r},80,0.9\nother.mp4,{n},1,1,9,9,0.9"),
        ("", "{n},-1,{l},20,40,60,0.9,-1,-1,-1"),
        ("Door camera,,,,,,", "{n},7,{l},20,40,60,0.9,1,-1"),
    ],
)
def test_table_is_read_by_its_header(clip, tmp_path, header, row_format):
    assert_expected_boxes(read_recorded(clip, write_table(tmp_path / "d.csv", header, row_format)))


@pytest.mark.parametrize(
    ("header", "row_format", "cause"),
    [
        ("", "{n},{l},20,{r},80,0.9", "6 columns"),
        ("", "{n},{l},20,{r},80,0.9,0", "Give it a header"),
        ("frame,a,b,c,d,score", "{n},{l},20,{r},80,0.9", "does not name a box's columns"),
        ("x1,y1,x2,y2,score", "{l},20,{r},80,0.9", "no column that gives the frame"),
        ("frame,x1,y1,x2,y2,score", "{n},{l},20,{r},80,90", "Scale them to 0-1"),
        ("frame,x1,y1,x2,y2,score", "{n},{l},,{r},80,0.9", "line 2: y1 is empty"),
        ("frame,x1,y1,x2,y2,score", "{n},{l},20,{r},80,0,9", "line 2: 7 cells"),
        ("frame,x1,y1,x2,y2,score", "{n}00,{l},20,{r},80,0.9", "frame 1000, but the source has 10"),
        ("frame,x1,y1,x2,y2,score", '{n},{l},20,"1,234",80,1', "not an unambiguous number"),
        ("time,x1,y1,x2,y2,score", "{i}00,{l},20,{r},80,0.9", "time_ms"),
        ("cam,frame,x1,y1,x2,y2,score", "{n},{n},{l},20,{r},80,0.9", "several cameras"),
        ("frame,x1,y1,x2,y2,score,class", "{n},{l},20,{r},80,0.9,0.5", "class 0.5"),
    ],
)
def test_ambiguous_table_is_refused_with_its_cause(clip, tmp_path, header, row_format, cause):
    with pytest.raises(SourceError, match=cause):
        read_recorded(clip, write_table(tmp_path / "d.csv", header, row_format))


@pytest.mark.parametrize(
    ("header", "row_format", "cause"),
    [
        ("frame,x1,y1,x2,y2,score", "{n},{l},70,40,60,0.9", "name them width and height"),
        ("frame,x1,y1,x2,y2,score", "{n},{l}0,200,{r}0,800,0.9", "outside the 200x100 frame"),
        ("", "{n},-1,1{l},40,1{r},90,0.9", "look like x2 and y2"),
    ],
)
def test_boxes_that_do_not_fit_the_frame_fail_the_camera(clip, tmp_path, caplog, header, row_format, cause):
    assert read_recorded(clip, write_table(tmp_path / "d.csv", header, row_format)) == []
    assert cause in caplog.text


def test_unknown_first_frame_is_reported_and_can_be_set(clip, tmp_path, caplog):
    path = write_table(tmp_path / "d.csv", "frame,x1,y1,x2,y2,score", "{i},{l},20,{r},80,0.9", [4, 5])
    frames = read_recorded(clip, path, detections_first_frame=0)
    assert [frame.frame_number for frame in frames if frame.recorded] == [4, 5] and not caplog.text
    read_recorded(clip, path)
    assert "from 0 or from 1" in caplog.text


def test_frames_that_the_detector_skipped_keep_their_track(clip, tmp_path):
    path = write_table(tmp_path / "d.csv", "frame,x1,y1,x2,y2,score", "{i},{l},20,{r},80,0.9", NUMBERS[::2])
    tracks = select_tracks(run_stages(read_recorded(clip, path), *create_stages("detect", "l1", rescue="off")))
    assert [(event.ids, event.origins) for event in tracks] == [([1], ["detected"]), ([1], ["carried"])] * 5


@pytest.mark.parametrize(
    ("columns", "cells", "expected_names"),
    [
        ("label", ("car", "Person"), {"0": "Person", "1": "car"}),
        ("class,name", ("7,car", "3,person"), {"3": "person", "7": "car"}),
        ("class_id", ("2", "0"), {"0": "person", "2": "2"}),
    ],
)
def test_class_columns_give_ids_and_names(clip, tmp_path, columns, cells, expected_names):
    row_format = f"{{n}},100,10,150,40,0.8,{cells[0]}\n{{n}},{{l}},20,{{r}},80,0.9,{cells[1]}"
    frames = read_recorded(clip, write_table(tmp_path / "d.csv", f"frame,x1,y1,x2,y2,score,{columns}", row_format))
    assert frames[0].class_names == expected_names
    assert [f"{class_id:g}" for class_id in get_rows(frames[0])[:, 5]] == list(expected_names)


@pytest.mark.parametrize("is_dataset", [False, True])
def test_coco_json_is_read(clip, tmp_path, is_dataset):
    scale = 2 if is_dataset else 1
    content = [
        {"image_id": 100 - n if is_dataset else n, "category_id": 1, "score": 0.9}
        | {"bbox": [scale * value for value in (10 + 2 * n, 20, 40, 60)]}
        for n in NUMBERS
    ]
    if is_dataset:
        images = [{"id": 100 - n, "file_name": f"frame_{n - 1:06}.PNG", "width": 400, "height": 200} for n in NUMBERS]
        content = {"images": images, "annotations": content, "categories": [{"id": 1, "name": "worker"}]}
    (tmp_path / "d.json").write_text(json.dumps(content))
    frames = read_recorded(clip, tmp_path / "d.json")
    assert_expected_boxes(frames)
    assert frames[0].class_names == {"1": "worker" if is_dataset else "person"}


@pytest.mark.parametrize(
    ("row_format", "names_file", "names_text"),
    [
        ("1 {c} 0.5 0.2 0.6 0.9", "classes.txt", "car\nperson\n"),
        ("1 {c} 0.5 0.2 0.6 0.9 17", "data.yaml", "nc: 2\nnames: ['car', \"person\"]\n"),
        ("1 {c} 0.5 0.2 0.6" + " 0.1" * 51 + " 0.9", "data.yaml", "names:\n  0: car # note\n  1: person\nval: x"),
        ("1 {l} 0.2 {r} 0.5 {l} 0.8 0.9", "data.yaml", "names:\n- car\n- person"),
    ],
    ids=["box", "tracked", "pose", "polygon"],
)
def test_yolo_labels_are_read(clip, tmp_path, row_format, names_file, names_text):
    (tmp_path / "labels").mkdir()
    (tmp_path / names_file).write_text(names_text)
    (tmp_path / "labels/other_3.txt").write_text(row_format.format(c=0.5, l=0.4, r=0.6))
    for number in NUMBERS:
        values = {key: value / WIDTH for key, value in get_values(number).items()}
        (tmp_path / f"labels/clip_{number}.txt").write_text(row_format.format(**values))
    frames = read_recorded(clip, tmp_path)
    assert_expected_boxes(frames)
    assert frames[0].class_names == {"1": "person"}


def test_labels_of_an_image_directory_are_matched_by_name(tmp_path):
    for name in ("a_50", "a_70", "a_90"):
        Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / f"{name}.png")
    (tmp_path / "a_70.txt").write_text("0 0.5 0.5 0.2 0.6")
    assert [get_rows(frame).tolist() for frame in read_recorded(tmp_path, tmp_path)] == [
        [],
        [[80, 20, 120, 80, 1, 0]],
        [],
    ]


def test_header_of_a_sequences_det_txt_is_honoured(tmp_path):
    (tmp_path / "det").mkdir()
    (tmp_path / "seqinfo.ini").write_text("frameRate=10\nseqLength=10\nimWidth=200\nimHeight=100\n")
    write_table(tmp_path / "det/det.txt", "frame,id,x1,y1,x2,y2,score", "{n},-1,{l},20,{r},80,0.9")
    assert_expected_boxes(read_frames({"a": tmp_path})[:-1])


def test_stream_id_depends_on_the_detections(clip, tmp_path):
    row_formats = ["{n},{l},20,{r},80", "{n},{l}.0,20,{r},80", "{n},{l},21,{r},80"]
    paths = (write_table(tmp_path / "d.csv", "frame,x1,y1,x2,y2", row_format) for row_format in row_formats)
    streams = [read_recorded(clip, path)[0].stream for path in paths]
    assert streams[0] == streams[1] != streams[2]


def test_detections_option_for_several_cameras_needs_a_placeholder():
    sources = ["a=sim://1", "b=sim://2"]
    cameras = load_configuration({"detections": "{camera}.csv"}, None, sources).cameras
    assert [str(camera.detections) for camera in cameras.values()] == ["a.csv", "b.csv"]
    with pytest.raises(ConfigurationError, match="2 cameras"):
        load_configuration({"detections": "d.csv"}, None, sources)
