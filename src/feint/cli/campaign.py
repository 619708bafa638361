"""A search over all the images: taken up where it stopped, spread over workers, and stored as it comes."""

import time
from collections.abc import Iterator
from pathlib import Path

from feint.cli.site import Pairing, Site
from feint.comparing.bout import Part
from feint.io.journal import Entry, Journal, discard_progress
from feint.io.recorder import Recorder
from feint.runs.pool import Crew
from feint.runs.progress import counting


class Campaign:
    """`seconds` includes those of the runs that were stopped."""

    def __init__(self, site: Site, crew: Crew | None, folder: Path) -> None:
        self._site, self._crew, self._folder = site, crew, folder
        self._journals: list[Journal] = []
        self.seconds = 0.0

    def search(self, pairing: Pairing, recorder: Recorder | None = None) -> list[Part]:
        """Every block, without pixels."""
        data, evaluator = self._site.sets[pairing[0]], self._site.prepared(pairing)[0].worker.evaluator
        self._journals.append(journal := Journal(self._folder, self._site.recipe, len(self._journals), evaluator))
        parts = []
        with counting(pairing[1], len(data), None if self._crew else evaluator) as advance:
            for entry in self._entries(pairing, journal, recorder):
                if recorder is not None:
                    recorder.gallery.keep(entry.part, entry.examples)
                parts.append(entry.part)
                self.seconds += entry.seconds
                advance(len(entry.part.indices))
        return parts

    def close(self) -> None:
        """Once the result is stored."""
        if not any(journal.has_gap for journal in self._journals):
            discard_progress(self._folder)

    def _entries(self, pairing: Pairing, journal: Journal, recorder: Recorder | None) -> Iterator[Entry]:
        yield from journal.earlier()
        start = time.perf_counter()
        for part in self._fresh_parts(pairing, journal.images):
            if recorder is not None:
                recorder.save_images(part)
            now = time.perf_counter()
            entry = Entry(part.without_images(), recorder.gallery.wanted(part) if recorder else {}, now - start)
            journal.add(entry)
            start = now
            yield entry

    def _fresh_parts(self, pairing: Pairing, done: int) -> Iterator[Part]:
        site, crew, data = self._site, self._crew, self._site.sets[pairing[0]]
        on_gpu = crew.on_gpu if crew else data.classifier.device.type != "cpu"
        return (crew or site).parts(
            pairing, data.indices[done:], site.block_size(pairing, crew.size if crew else 1, on_gpu)
        )
