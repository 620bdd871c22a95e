groups:
  - name: trackbus
    rules:
      # The second half works without the producer's metrics. Only live cameras have a clock offset.
      - alert: CameraSilent
        expr: |
          max by (camera) (time() - (trackbus_last_frame_timestamp_seconds > 0) > 15 and trackbus_camera_live == 1)
          or max by (camera) (rate(trackbus_frames_received_total{stage="detect"}[30s]) == 0 and trackbus_clock_offset_seconds)
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.camera }} sends no frames" }

      - alert: CameraNeverSeen
        expr: max by (camera) (trackbus_last_frame_timestamp_seconds) == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.camera }} has sent no frame since its producer started" }

      - alert: SiteFileInvalid
        expr: max by (instance, camera) (trackbus_config_errors) > 0
        labels: { severity: critical }
        annotations: { summary: "An edit of the site file on {{ $labels.instance }} is not applied: see its log" }

      - alert: PictureFrozen
        expr: max by (camera) (rate(trackbus_frames_frozen_total[2m]) / rate(trackbus_frames_published_total[2m])) > 0.999
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.camera }} repeats one image" }

      - alert: ClockDrifting
        expr: max by (camera) (min_over_time(abs(trackbus_clock_offset_seconds)[2m:15s])) > 2
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "The times of {{ $labels.camera }} are more than 2 s from detect's clock" }

      - alert: FrameRateTooLow
        expr: |
          0 < sum by (camera) (rate(trackbus_frames_published_total{stage="detect"}[1m])) < 2
          and on (camera) trackbus_clock_offset_seconds
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.camera }} is tracked at under 2 frames/s" }

      - alert: CalibrationDisagrees
        expr: max by (camera) (trackbus_calibration_disagreement) > 0.5
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.camera }} contradicts the site's other cameras: calibrate it again" }

      # Only live cameras have a clock offset. Files may be any distance apart in event time.
      - alert: GlobalIdsDelayed
        expr: max by (site) (trackbus_watermark_lag_seconds) > 30 and on () trackbus_clock_offset_seconds
        for: 30s
        labels: { severity: warning }
        annotations: { summary: "The global IDs, counts and history of {{ $labels.site }} wait for a camera that is behind" }

      - alert: LagGrowing
        expr: sum by (stage) (deriv(trackbus_consumer_lag_records[2m])) > 1 and sum by (stage) (trackbus_consumer_lag_records) > 500
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.stage }} reads its input more slowly than it arrives" }

      - alert: DeadLetters
        expr: sum by (stage) (increase(trackbus_dead_letters_total[5m])) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.stage }} refuses events: see trackbus tail --topic dead-letters" }

      - alert: InputLost
        expr: |
          max by (stage) (
            increase(trackbus_offsets_lost_total[10m]) > 0
            or (trackbus_offsets_lost_total > 0 unless trackbus_offsets_lost_total offset 10m)
          )
        labels: { severity: critical }
        annotations: { summary: "Input expired before {{ $labels.stage }} read it" }

      - alert: IdChurn
        expr: |
          sum by (camera) (rate(trackbus_tracks_started_total[5m]))
          / clamp_min(sum by (camera) (avg_over_time(trackbus_active_tracks{stage="l1"}[5m])), 1) > 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Tracks in {{ $labels.camera }} last under a second on average" }

      # The second half is for targets that leave service discovery when they die.
      - alert: WorkerDown
        expr: |
          max by (instance) (up{job="trackbus"}) == 0
          or (max by (stage) (max_over_time(trackbus_ready[1h])) unless on (stage) trackbus_ready == 1)
        for: 20s
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }}{{ $labels.stage }} is down" }
