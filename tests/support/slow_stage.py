"""trackbus with one stage that takes SLOW_SECONDS for each frame, as with a heavy model.

SLOW_ROLE names the stage, by default detect. It is fast again once the file SLOW_UNTIL_PATH exists.
HANG_SECONDS replaces the timeout of the first batch, after which /healthz fails.
"""

import os
import time

from consumers.stage import CameraStage
from monitoring import watchdog
from trackbus.cli.app import main

process_frame = CameraStage._process_frame


def process_frame_slowly(stage, frame, outputs):
    is_warm_up = frame.camera.isdigit()
    has_recovered = os.path.exists(os.environ.get("SLOW_UNTIL_PATH", ""))
    if stage.name == os.environ.get("SLOW_ROLE", "detect") and not (is_warm_up or has_recovered):
        time.sleep(float(os.environ["SLOW_SECONDS"]))
    process_frame(stage, frame, outputs)


if __name__ == "__main__":
    CameraStage._process_frame = process_frame_slowly
    if "HANG_SECONDS" in os.environ:
        watchdog.FIRST_BATCH_TIMEOUT_SECONDS = float(os.environ["HANG_SECONDS"])
    main()
