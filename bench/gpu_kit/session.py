"""Runs jobs until a deadline, and reports and saves each result as it comes."""

import json
import time

from worker import Worker


class Session:
    """`results` has a row for each job, by part and label. A job that has one is not run again."""

    def __init__(self, kit, results, path, seconds, patience):
        self.results, self.left_over = results, 0
        self._kit, self._path, self._patience = kit, path, patience
        self._deadline = time.monotonic() + seconds
        self._worker = Worker()

    def run(self, name, part, jobs):
        rows = self.results["parts"].setdefault(name, {})
        waiting = [job for job in jobs if label_of(job) not in rows]
        if waiting and time.monotonic() < self._deadline:
            print(f"\n{part.title}", flush=True)
        for job in waiting:
            row = self._attempt(part, job)
            if row is None:
                self.left_over += 1
                continue
            rows[label_of(job)] = row
            self._save()
            if row or not part.is_quiet:
                print(f"  {label_of(job):42}{describe(row)}", flush=True)

    def _attempt(self, part, job):
        """The job's row, or None if the time is up."""
        checks = (self.results["parts"].get(name, {}) for name in ("networks", "operations"))
        if part.needs_torch and any("failure" in rows.get(job[0], {}) for rows in checks):
            return {"skipped": "its check failed"}
        left, limit = self._deadline - time.monotonic(), self._patience or part.seconds
        if left <= 0:
            return None
        row = self._worker.run(part.function, (self._kit, *job), min(left, limit))
        return None if "timed_out" in row and left < limit else row

    def _save(self):
        """A run that is killed leaves a whole file."""
        if self._path:
            partial = self._path.with_name(f"{self._path.name}.partial")
            partial.write_text(json.dumps(self.results, indent=1))
            partial.replace(self._path)

    def summarize(self):
        """Print the totals, and return whether every job ran and none failed."""
        failures = 0
        print()
        for name, rows in self.results["parts"].items():
            failed, skipped, differing = (
                [label for label, row in rows.items() if key in row]
                for key in ("failure", "skipped", "differences")
            )
            failures += len(failed)
            counts = [f"{len(rows) - len(failed) - len(skipped)} passed"]
            counts += [f"{len(skipped)} skipped"] * bool(skipped)
            counts += [f"{len(differing)} differ from the simulator"] * bool(differing)
            counts += [f"{len(failed)} FAILED, such as {', '.join(failed[:3])}"] * bool(failed)
            print(f"{name:12}{', '.join(counts)}")
        if self.left_over:
            print(f"Out of time, with {self.left_over} jobs left: go on with --json FILE --resume")
        return not failures and not self.left_over

    def close(self):
        self._worker.close()


def label_of(job):
    return " ".join(job)


def describe(row):
    if "skipped" in row:
        return f"skipped: {row['skipped']}"
    error = f"error {row['error']:.1e}" if "error" in row else ""
    if "failure" in row:
        return f"FAILED: {row['failure']}  {error}".rstrip()
    if "differences" in row:
        return f"ok, but {sum(d['count'] for d in row['differences'])} values have other bits"
    if "seconds" not in row:
        return f"ok  {error}".rstrip()
    ours, peer = row["seconds"]["rabbet"], row["seconds"]["peer"]
    text = f"{ours * 1e6:9.1f} {peer * 1e6:9.1f} {peer / ours:6.2f}  {row['peer']:14}"
    if "tflops" in row:
        text += f"{row['tflops']:.1f} TFLOP/s"
    if "share_of_copy" in row:
        text += f"{row['share_of_copy']:.0%} of a copy's speed"
    if "serial" in row["seconds"]:
        text += f"  {row['seconds']['serial'] / ours:.2f} by overlap"
    return text.rstrip()
