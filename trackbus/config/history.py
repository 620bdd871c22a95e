"""From settings to the history writer's configuration."""

from consumers.history.writer import HistoryConfig
from trackbus.config.settings import Settings


def resolve_history_config(settings: Settings) -> HistoryConfig:
    """By default, live appearance is deleted on close: no process would be left to delete it in time."""
    search_retention = settings.search_retention
    return HistoryConfig(
        track_retention_seconds=settings.track_retention,
        search_retention_seconds=settings.pixel_retention if search_retention is None else search_retention,
        keeps_appearance_on_close=search_retention is not None,
        timezone=settings.timezone,
    )
