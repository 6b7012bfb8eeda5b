"""What Prometheus can see. No label holds anything that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "wavo_requests", "Uploads and live streams, by how they ended", ["protocol", "outcome"], registry=registry
        )
        self.running = Gauge("wavo_requests_in_progress", "Those under way", ["protocol"], registry=registry)
        self.seconds = Histogram(
            "wavo_request_seconds", "How long they took", ["protocol"], buckets=_SECONDS, registry=registry
        )
        self.audio_seconds = Counter("wavo_audio_seconds", "Audio that was transcribed", ["model"], registry=registry)
