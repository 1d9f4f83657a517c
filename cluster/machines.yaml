# A cluster of your own Linux machines, reached by SSH. Run `ray up cluster/machines.yaml` from the root of the checkout.
# Each needs the same patch release of Python 3.14, rsync, and one shared directory at the same path.
# Fill in the values marked EDIT.
cluster_name: tmlc

provider:
  type: local
  head_ip: 192.0.2.10  # EDIT
  worker_ips: [192.0.2.11, 192.0.2.12]  # EDIT

auth:
  ssh_user: me  # EDIT
  # Every machine must accept this key. Ray copies it to the head, which uses it to start the workers.
  ssh_private_key: ~/.ssh/tmlc

file_mounts:
  ~/tmlc-dist: .
rsync_exclude: [.git, .venv, runs, build, dist]

setup_commands:
  # Ray refuses a node whose Python differs from the head's, even in its patch release.
  - >-  # EDIT: the release that `python3.14 --version` prints on the head
    python3.14 --version | grep -Fx 'Python 3.14.8' ||
    { echo "Install Python 3.14.8 as python3.14 on $(hostname), or edit cluster/machines.yaml." >&2; exit 1; }
  - python3.14 -m venv ~/tmlc-venv
  - ~/tmlc-venv/bin/pip install -c ~/tmlc-dist/constraints.txt ~/tmlc-dist
  # Ray's launcher calls `ray` in a fresh shell.
  - grep -q tmlc-venv ~/.bashrc || echo 'export PATH=~/tmlc-venv/bin:$PATH RAY_AUTH_MODE=token' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# Each machine is given the address at which SSH reached it. Left to guess, Ray takes the one that leads to the internet,
# or 127.0.1.1 where none does. Ray's second autoscaler miscounts a listed head and leaves a machine out, so it is off.
head_start_ray_commands:
  - ray stop
  - >-  # EDIT: TMLC_OUTPUT_DIR is the shared directory, or an s3:// URI
    cd ~/tmlc-dist && ulimit -n 65536; RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 TMLC_OUTPUT_DIR=/mnt/shared/tmlc
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_AUTH_MODE=token
    ray start --address=$RAY_HEAD_IP:6379 --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
