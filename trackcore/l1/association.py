"""One association pass: build the sparse affinity graph between tracks and detections, and solve it."""

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels import simd
from trackcore.kernels.assignment import insert_top_k_edge, solve_assignment_in_place
from trackcore.kernels.geometry import get_box
from trackcore.kernels.jit import Record, kernel
from trackcore.l1.configs import ALL_TRACKS, CONFIRMED_TRACKS, FUSION_ADAPTIVE, FUSION_GATED, FUSION_NONE
from trackcore.l1.costs import compute_direction_consistency, fuse_embedding_distance
from trackcore.l1.motion_affinity import (
    AFFINITY,
    DETECTION_INDEX,
    IOU,
    TRACK_INDEX,
    append_pairs,
    score_pairs,
    uses_likelihood,
    write_query,
)
from trackcore.l1.state import (
    HIGH_SCORE,
    LOW_SCORE,
    MATCHED,
    MAX_CANDIDATES_PER_TRACK,
    PAIR_BLOCK_SIZE,
    UNMATCHED_INDEX,
    ScratchBuffers,
    select_detections,
)
from trackcore.vision.embeddings import compute_cosine_distance

# A track that was matched in the previous frame may match a detection of another class, at a reduced affinity.
_MIN_CROSS_CLASS_IOU = 0.7
_CROSS_CLASS_AFFINITY_FACTOR = 0.3
_MAX_ADAPTIVE_BOOST = 0.5
_MAX_TENTATIVE_COST_STEP_SECONDS = 0.75  # over a longer step, a new track's uncertainty alone costs as much
_EPSILON = 1e-6
_PAIR_BUDGET = 4_000_000  # overlapping pairs scored in one pass; only a pile of over 2,000 boxes has more


@kernel
def get_class_id(detections: Array, detection_index: int) -> int:
    return int(detections[detection_index, 5]) if detections.shape[1] > 5 else 0


@kernel
def _uses_embeddings(pass_config: Record, embeddings: Array) -> bool:
    return bool(pass_config.fusion != FUSION_NONE and len(embeddings) > 0)


@kernel
def _uses_gate(pass_config: Record, config: Record, embeddings: Array) -> bool:
    return bool(uses_likelihood(config) or (pass_config.fusion == FUSION_GATED and len(embeddings) > 0))


@kernel
def _update_top_two(node: Record, similarity: float) -> None:
    node.second_best = max(node.second_best, min(node.best, similarity))
    node.best = max(node.best, similarity)


@kernel
def _add_adaptive_similarities(edges: Array, similarities: Array, rows: Array, columns: Array, weight: float) -> None:
    """Deep OC-SORT: boost `weight` by the gap between the top two similarities of the track and of the detection."""
    for edge in edges:
        rows[edge.row].best = rows[edge.row].second_best = 0.0
        columns[edge.column].best = columns[edge.column].second_best = 0.0
    for edge_index in range(len(edges)):
        _update_top_two(rows[edges[edge_index].row], similarities[edge_index])
        _update_top_two(columns[edges[edge_index].column], similarities[edge_index])
    for edge_index in range(len(edges)):
        edge = edges[edge_index]
        row_boost = min(rows[edge.row].best - rows[edge.row].second_best, _MAX_ADAPTIVE_BOOST)
        column_boost = min(columns[edge.column].best - columns[edge.column].second_best, _MAX_ADAPTIVE_BOOST)
        edge.affinity += (weight + (row_boost + column_boost) / 2) * similarities[edge_index]


@kernel
def _record_match_margins(tracks: Array, edges: Array, rows: Array, columns: Array) -> None:
    """Set each matched track's margin: its affinity minus that of the best other edge of its track or detection.

    It is at most 1, and 1 without another edge.
    """
    for column in columns:
        column.second_best = 0.0
    for row in rows:
        row.best = row.second_best = 0.0
    for edge in edges:
        row = rows[np.uint32(edge.row)]
        column = columns[np.uint32(edge.column)]
        # Affinities are positive, and a product is faster than a branch that is often mispredicted.
        matched_affinity = edge.affinity * (row.matched_column == edge.column)
        row.best += matched_affinity
        row.second_best = simd.maximum(row.second_best, edge.affinity - matched_affinity)
        column.second_best = simd.maximum(column.second_best, edge.affinity - matched_affinity)
    for track_index in range(len(rows)):
        row = rows[track_index]
        if row.matched_column >= 0:
            other_affinity = simd.maximum(row.second_best, columns[row.matched_column].second_best)
            tracks[track_index].match_margin = simd.select(
                other_affinity > 0, simd.minimum(1.0, row.best - other_affinity), 1.0
            )


@kernel
def _get_missed_seconds(state: Record, track: Record) -> float:
    return float(state.clock.now - state.time_step - track.last_update_time)


@kernel
def _select_tracks(state: Record, tracks: Array, pass_config: Record, track_indices: Array) -> int:
    """Write the tracks that take part in the pass to `track_indices`, and return their count."""
    selected_count = 0
    for track_index in range(len(tracks)):
        track = tracks[track_index]
        has_status = (track.is_confirmed != 0) == (pass_config.track_selection == CONFIRMED_TRACKS)
        is_selected = has_status | (pass_config.track_selection == ALL_TRACKS)
        is_recent = _get_missed_seconds(state, track) <= pass_config.max_missed_seconds + _EPSILON
        track_indices[np.uint32(selected_count)] = track_index
        selected_count += is_selected & is_recent & (track.detection_index == UNMATCHED_INDEX)  # with no branch
    return selected_count


@kernel
def _limit_pairs(detection_indices: Array, max_count: int, fraction: float) -> None:
    """Move `max_count` of a track's candidates to the start. Over all tracks of a pile, `fraction` covers them all."""
    offset = int((len(detection_indices) - max_count + 1) * fraction)
    for position in range(max_count):
        detection_indices[position] = detection_indices[position + offset]


@kernel
def _append_edges(
    state: Record,
    tracks: Array,
    track_embeddings: Array,
    detections: Array,
    embeddings: Array,
    scratch: ScratchBuffers,
    pass_config: Record,
    config: Record,
    pair_count: int,
    edge_count: int,
) -> int:
    """Add direction, appearance and class to the scored pairs, and keep the best. Returns the new `edge_count`."""
    uses_embeddings = _uses_embeddings(pass_config, embeddings)
    min_iou = -1.0 if _uses_gate(pass_config, config, embeddings) else pass_config.min_iou
    previous_track_index = -1
    row_start = edge_count
    for pair_index in range(pair_count):
        iou = scratch.pair_values[IOU, pair_index]
        if iou <= min_iou:
            continue
        track_index = scratch.pair_indices[TRACK_INDEX, pair_index]
        detection_index = scratch.pair_indices[DETECTION_INDEX, pair_index]
        track = tracks[track_index]
        affinity = scratch.pair_values[AFFINITY, pair_index]
        if pass_config.direction_weight:
            box = get_box(detections, detection_index)
            consistency = compute_direction_consistency(track, box, config.use_corner_direction)
            affinity += pass_config.direction_weight * detections[detection_index, 4] * consistency
        similarity = 0.0
        if uses_embeddings:
            distance, track_norm, detection_norm = compute_cosine_distance(
                track_embeddings, track_index, embeddings, detection_index
            )
            distance *= state.distance_scale
            reliability = min(1.0, 2 * track_norm, 2 * detection_norm)
            if reliability > 0:
                similarity = max(0.0, 1 - distance)
                box = get_box(detections, detection_index)
                affinity = fuse_embedding_distance(
                    affinity, iou, distance, reliability, track, box, pass_config, config
                )
        if get_class_id(detections, detection_index) != track.class_id:
            may_change_class = iou > _MIN_CROSS_CLASS_IOU and _get_missed_seconds(state, track) < _EPSILON
            affinity = affinity * _CROSS_CLASS_AFFINITY_FACTOR if may_change_class else 0.0
        row_start += (edge_count - row_start) * (track_index != previous_track_index)  # with no branch
        previous_track_index = track_index
        edge_index, edge_count = insert_top_k_edge(
            scratch.edges, row_start, edge_count, MAX_CANDIDATES_PER_TRACK, track_index, detection_index, affinity
        )
        if pass_config.fusion == FUSION_ADAPTIVE and edge_index >= 0:
            scratch.similarities[edge_index] = similarity
    return edge_count


@kernel
def associate_detections(
    state: Record,
    tracks: Array,
    track_embeddings: Array,
    detections: Array,
    embeddings: Array,
    scratch: ScratchBuffers,
    pass_config: Record,
    config: Record,
) -> None:
    """Set `detection_index` on the tracks that this pass matches, and mark their detections MATCHED."""
    grid = select_detections(scratch, detections, LOW_SCORE if pass_config.use_low_scores else HIGH_SCORE)
    if grid.box_count == 0:
        return
    selected_count = _select_tracks(state, tracks, pass_config, scratch.selected_indices)
    track_indices = scratch.selected_indices[:selected_count]
    uses_gate = _uses_gate(pass_config, config, embeddings)
    tentative_cost = pass_config.tentative_cost if state.time_step <= _MAX_TENTATIVE_COST_STEP_SECONDS else 0.0
    for track_index in track_indices:
        track = tracks[track_index]
        missed_cost = pass_config.missed_cost_per_second * _get_missed_seconds(state, track)
        costs = (missed_cost, tentative_cost * (track.is_confirmed == 0))
        write_query(track, costs, uses_gate, pass_config, config, scratch.queries[track_index])

    max_pairs_per_track = _PAIR_BUDGET // max(len(tracks), 1)
    edge_count = 0
    pair_count = 0
    for track_index in track_indices:
        start = pair_count
        pair_count = append_pairs(scratch, grid, track_index, start)
        if pair_count - start > max_pairs_per_track:
            candidates = scratch.pair_indices[DETECTION_INDEX, start:pair_count]
            _limit_pairs(candidates, max_pairs_per_track, track_index / len(tracks))
            pair_count = start + max_pairs_per_track
        if pair_count >= PAIR_BLOCK_SIZE or track_index == track_indices[-1]:
            score_pairs(scratch, pair_count, detections, state.time_step, pass_config, config)
            edge_count = _append_edges(
                state,
                tracks,
                track_embeddings,
                detections,
                embeddings,
                scratch,
                pass_config,
                config,
                pair_count,
                edge_count,
            )
            pair_count = 0
    if edge_count == 0:
        return

    edges = scratch.edges[:edge_count]
    rows = scratch.rows[: len(tracks)]
    columns = scratch.columns[: len(detections)]
    if pass_config.fusion == FUSION_ADAPTIVE and len(embeddings):
        _add_adaptive_similarities(edges, scratch.similarities, rows, columns, pass_config.embedding_weight)
    solve_assignment_in_place(edges, rows, columns, scratch.detection_indices)
    for track_index in range(len(tracks)):
        matched_column = rows[track_index].matched_column
        if matched_column >= 0:
            tracks[track_index].detection_index = matched_column
            scratch.detection_statuses[matched_column] = MATCHED
    if config.record_match_margins:
        _record_match_margins(tracks, edges, rows, columns)
