# A Ray cluster on AWS for `ray up cluster.yaml`. docs/cluster.md has the steps.
# Replace every value that starts with REPLACE. This file holds no secret, and needs none.
cluster_name: shardsage
max_workers: 36
idle_timeout_minutes: 15  # a host that holds shards can look idle between passes

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true  # no host has a public address; reach the head over a VPN or a bastion
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: shardsage
  image: rayproject/ray:2.61.0-py314
  run_options: [--ulimit nofile=65536:65536, --env RAY_AUTH_MODE=token, --env RAY_USAGE_STATS_ENABLED=0]

# `ray get-auth-token --generate` writes the token on your machine.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/requirements.lock: requirements.lock
  ~/install_dgl.py: pipeline/shardsage/install_dgl.py

setup_commands:
  - chmod 600 ~/.ray/auth_token
  - pip install -q -r ~/requirements.lock
  - python ~/install_dgl.py

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the driver only: no shards, and no tasks
    node_config: &host
      InstanceType: m7a.xlarge
      ImageId: REPLACE-with-an-Ubuntu-image-that-has-Docker-the-NVIDIA-container-toolkit-and-a-driver-for-CUDA-13
      # Without a group of your own, Ray makes one that opens SSH to the internet. Yours should admit
      # all traffic from itself, SSH from your own network, and nothing else.
      SecurityGroupIds: [REPLACE-with-a-security-group]
      SubnetIds: [REPLACE-with-a-private-subnet-that-has-NAT]
      # The head launches the workers. docs/cluster.md lists the permissions of both profiles.
      IamInstanceProfile: {Name: REPLACE-with-a-profile-that-may-use-the-bucket-and-launch-workers}
      MetadataOptions: {HttpTokens: required, HttpPutResponseHopLimit: 2}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true}}
  cpu:
    min_workers: 0  # the job's cluster.cpus asks for them
    max_workers: 32
    resources: {}
    node_config: &worker
      <<: *host
      InstanceType: r7a.8xlarge
      IamInstanceProfile: {Name: REPLACE-with-a-profile-that-may-use-the-bucket}
  gpu:
    min_workers: 0  # the job's cluster.gpus asks for them
    max_workers: 4
    resources: {}
    node_config: {<<: *worker, InstanceType: g6.8xlarge}
    docker:  # torch brings CUDA with it, but Ray's plain image does not ask Docker for the GPUs
      worker_run_options: [--env NVIDIA_VISIBLE_DEVICES=all, "--env NVIDIA_DRIVER_CAPABILITIES=compute,utility"]

head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
