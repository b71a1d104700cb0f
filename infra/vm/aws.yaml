# A Ray cluster on EC2, for `ray up`. Fill in each YOUR_... as docs/deployment.md describes.
cluster_name: clozeline
auth_mode: token
max_workers: 8
idle_timeout_minutes: 10  # longer than the gap between two stages

provider:
  type: aws
  region: YOUR_REGION
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: YOUR_IMAGE
  container_name: clozeline
  run_options: [--init, --shm-size=16g, --ulimit=nofile=65536:65536]
  worker_run_options: [--gpus=all]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the driver, and nothing that could crowd it out
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &machine-image YOUR_AMI
      IamInstanceProfile: {Name: YOUR_HEAD_PROFILE}
      # With no group named, Ray would make one that opens SSH to the world.
      NetworkInterfaces: &private
        - DeviceIndex: 0
          SubnetId: YOUR_SUBNET
          Groups: [YOUR_SECURITY_GROUP]
          AssociatePublicIpAddress: false
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 1
    max_workers: 8
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6.12xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *machine-image
      IamInstanceProfile: {Name: YOUR_WORKER_PROFILE}
      NetworkInterfaces: *private
      BlockDeviceMappings: *disk

# A private registry needs its `docker login` here.
initialization_commands: []

# The image has everything. Left out, these would be filled with Ray's own installation steps.
setup_commands: []
head_setup_commands: []

# The launcher turns usage statistics on for the head, over the image's setting, unless it is given the flag.
# These commands run in the node's own container, so `ray stop` sees only the Ray that an earlier `ray up` started there.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --object-store-memory=1000000000
    --autoscaling-config=~/ray_bootstrap_config.yaml

# gloo would advertise whatever the host's name resolves to, which may be loopback, so it is told the interface.
worker_start_ray_commands:
  - ray stop
  - >-
    GLOO_SOCKET_IFNAME=$(awk '$2 == "00000000" {print $1; exit}' /proc/net/route)
    ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=4000000000
