# ray job submit --runtime-env jobs/runtime-env.yaml --working-dir . -- python jobs/train.py JOB
#
# Ships this checkout's shardsage to every host. The libraries come from the hosts themselves (cluster.yaml
# and jobs/kuberay/Dockerfile install them). For hosts that have only Ray, add:
#   pip: requirements.lock
py_modules: [pipeline/shardsage]
excludes: [/.git, /.venv, /data, /out, /docs, /tests, /benchmarks]
env_vars:
  PYTHONUNBUFFERED: "1"
  RAY_USAGE_STATS_ENABLED: "0"
