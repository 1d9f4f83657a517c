# An autoscaling cluster on AWS. Run `ray up cluster/config.yaml` from the root of the checkout.
# First create the roles in roles.yaml and fill in the values marked EDIT; docs/cluster.md has the steps.
cluster_name: tmlc
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b  # of that region
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-cpu
  container_name: tmlc
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env TMLC_OUTPUT_DIR=s3://my-bucket/tmlc  # EDIT: the Bucket and Prefix given to roles.yaml

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it drives and does not train
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: tmlc-head}
      # It has Docker and a current NVIDIA driver. The pinned torch needs 580 or later, and Ray's default image is older.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3}}]
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: m6i.4xlarge
      IamInstanceProfile: &profile {Name: tmlc-worker}
      ImageId: *image
      BlockDeviceMappings: &disk  # EDIT: streaming needs room for a worker's shard and its pseudo-rows
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3, Throughput: 500}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    docker:
      worker_image: rayproject/ray:2.61.0-py314-gpu
    node_config:
      InstanceType: g5.2xlarge
      IamInstanceProfile: *profile
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  ~/tmlc-dist: .
rsync_exclude: [.git, .venv, runs, build, dist]

# These replace Ray's defaults, which can install a nightly Ray and open the dashboard to the network.
setup_commands:
  - command -v nvidia-smi || pip install -c ~/tmlc-dist/constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
  - pip install -c ~/tmlc-dist/constraints.txt ~/tmlc-dist
  # A GPU node whose driver is too old fails here, with torch's reason, rather than in a job.
  - "! command -v nvidia-smi || python -c 'import torch; torch.cuda.init()'"
head_setup_commands:
  - pip install boto3
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    cd ~/tmlc-dist && ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
