"""Time each feature through Python, the command and HTTP, at its usual size and at ten times that.

    python benchmarks/interfaces.py [FEATURE ...] [--interfaces NAME ...] [--scales 1 10] [--directory DIR]

The usual sizes are 5,000 house sales with 500 queries; 120 rows of 2,000 columns; 300 monthly series of 72 values; one
half-hourly series of 5,000; 5,000 people in each table; a file of 20,000 rows; and 20,000 vectors of 384 dimensions.

A time is the best of up to five calls, of which none starts after a second. A command, or a first call, is timed once.
Each line gives the time at each scale, and the growth factor. A command's line adds its peak memory. With --directory,
the inputs and the fitted models are kept for the next run.
"""

import argparse
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

from interface_inputs import Inputs
from interface_jobs import FEATURES
from timing import format_duration, measure_best_time

import nearkin

INTERFACES = ["Python", "command", "HTTP"]


def measure_job(job):
    """Return the job's time in seconds, and its last result."""
    results = []
    return measure_best_time(lambda: results.append(job.function()), repeats=job.max_repeats), results[-1]


def measure_feature(feature, interfaces, scales, directory):
    """Print a line for each job of `feature` that uses one of `interfaces`."""
    times, peak_megabytes = defaultdict(list), defaultdict(list)
    for scale in scales:
        for job in FEATURES[feature](Inputs(directory / f"scale-{scale}", scale)):
            if job.interface in interfaces:
                seconds, result = measure_job(job)
                times[job.interface, job.name].append(seconds)
                if job.interface == "command":
                    peak_megabytes[job.interface, job.name].append(f"{result:.0f} MB")
    for (interface, name), seconds in times.items():
        durations = "".join(f"{format_duration(value):>10}" for value in seconds)
        growth = f"  x{seconds[-1] / seconds[0]:<5.1f}" if len(seconds) > 1 else ""
        memory = ", ".join(peak_megabytes[interface, name])
        print(f"{feature:13}{interface:8}{name:32}{durations}{growth} {memory}".rstrip(), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=", ".join(FEATURES))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--directory", type=Path)
    options = parser.parse_args()
    if unknown_features := set(options.features) - set(FEATURES):
        parser.error(f"FEATURE must be one of {', '.join(FEATURES)}; got {', '.join(sorted(unknown_features))}.")
    warnings.simplefilter("ignore", nearkin.NearkinWarning)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(options.directory or temporary_directory).resolve()
        for feature in options.features or FEATURES:
            measure_feature(feature, options.interfaces, options.scales, directory)


if __name__ == "__main__":
    main()
