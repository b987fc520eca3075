"""What is behind `launch/tpu.sh`: checking a run, and keeping it going on a Cloud TPU slice."""
