"""The code behind `launch/tpu.sh`: checking a run, and keeping it going on a Cloud TPU slice.

`launch` checks the run, writes its `job` and `bundle`, and starts the `watcher`, which drives the
slice through `gcloud`. On the slice, `launch/worker.sh` trains and `launch/guard.sh` cleans up.
"""
