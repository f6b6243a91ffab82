# The demo: every member on one machine, on the RAND health insurance table. See docs/deploy.md.
#
#   docker compose up -d --wait              two parties and a dealer
#   docker compose run --rm fit
#   docker compose run --rm sweep
#   docker compose --profile two-party up    the two parties alone, and a fit
#   docker compose --profile sites up        three sites, and an expectile job
#   docker compose --profile dask up         two parties with a Dask cluster each, and a fit
name: ssglm-demo

x-container: &container
  build: {context: .., dockerfile: deploy/Dockerfile, target: demo}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-daemon: &daemon
  <<: *container
  command: [serve, --config, /etc/ssglm/config.toml]
  depends_on:
    prepare: &prepared {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, ssglm, health, --config, /etc/ssglm/config.toml]
    interval: 10s
    timeout: 10s
    start_period: 60s

x-healthy: &healthy {condition: service_healthy}
x-started: &started {condition: service_started}

# A cluster admits only those who hold its key. They are given no member's key, and no table.
x-dask: &dask
  <<: *container
  profiles: [dask]
  depends_on: {prepare: *prepared}

x-scheduler: &scheduler
  <<: *dask
  entrypoint:
    - dask
    - scheduler
    - --protocol=tls
    - &ca --tls-ca-file=/etc/dask-tls/cluster.crt
    - &certificate --tls-cert=/etc/dask-tls/cluster.crt
    - &key --tls-key=/etc/dask-tls/cluster.key
    - --no-dashboard
    - &pages --dashboard-address=127.0.0.1:0

x-worker: &worker
  <<: *dask
  entrypoint:
    - dask
    - worker
    - *ca
    - *certificate
    - *key
    - --no-dashboard
    - *pages
    - --no-nanny
    - --nthreads=2
    - --memory-limit=0
    - --local-directory=/scratch  # Shares are spilled here, as /tmp is memory.

services:
  # It sees every key, which only a demo may allow. It keeps what an earlier run made.
  prepare:
    <<: *container
    entrypoint: [python, /opt/demo/prepare.py, /members]
    network_mode: none
    volumes:
      - insurer:/members/insurer
      - clinic:/members/clinic
      - dealer:/members/dealer
      - ana:/members/ana
      - north:/members/north
      - south:/members/south
      - west:/members/west
      - sam:/members/sam
      - fund:/members/fund
      - fund-dask:/members/fund-dask
      - hospital:/members/hospital
      - hospital-dask:/members/hospital-dask
      - notary:/members/notary
      - dana:/members/dana

  # Different columns for the same people.
  insurer:
    <<: *daemon
    profiles: [dealer, two-party]
    volumes: ["insurer:/etc/ssglm:ro", "insurer-state:/var/lib/ssglm"]

  clinic:
    <<: *daemon
    profiles: [dealer, two-party]
    volumes: ["clinic:/etc/ssglm:ro", "clinic-state:/var/lib/ssglm"]

  dealer:
    <<: *daemon
    profiles: [dealer]
    volumes: ["dealer:/etc/ssglm:ro", "dealer-state:/var/lib/ssglm"]

  fit:
    <<: *container
    profiles: [jobs]
    command:
      - fit
      - &formula mdvis ~ logc + idp + physlm + disea + linc + xage + female
      - --family=poisson
      - --federation=/etc/ssglm/config.toml
    volumes: ["ana:/etc/ssglm:ro"]
    depends_on: {insurer: *healthy, clinic: *healthy, dealer: *healthy}

  sweep:
    <<: *container
    profiles: [jobs]
    command: [sweep, *formula, --federation=/etc/ssglm/config.toml]
    volumes: ["ana:/etc/ssglm:ro"]
    depends_on: {insurer: *healthy, clinic: *healthy, dealer: *healthy}

  fit-two-party:
    <<: *container
    profiles: [two-party]
    command:
      - fit
      - *formula
      - --family=poisson
      - --triples=two-party
      - --federation=/etc/ssglm/config.toml
    volumes: ["ana:/etc/ssglm:ro"]
    depends_on: {insurer: *healthy, clinic: *healthy}

  # The same columns for different people.
  north:
    <<: *daemon
    profiles: [sites]
    volumes: ["north:/etc/ssglm:ro", "north-state:/var/lib/ssglm"]

  south:
    <<: *daemon
    profiles: [sites]
    volumes: ["south:/etc/ssglm:ro", "south-state:/var/lib/ssglm"]

  west:
    <<: *daemon
    profiles: [sites]
    volumes: ["west:/etc/ssglm:ro", "west-state:/var/lib/ssglm"]

  expectile:
    <<: *container
    profiles: [sites]
    command: [expectile, *formula, "--tau=0.5,0.9", --federation=/etc/ssglm/config.toml]
    volumes: ["sam:/etc/ssglm:ro"]
    depends_on: {north: *healthy, south: *healthy, west: *healthy}

  # Two parties whose lanes run on clusters of their own, and a dealer whose lanes are threads.
  fund:
    <<: *daemon
    profiles: [dask]
    volumes:
      - fund:/etc/ssglm:ro
      - fund-state:/var/lib/ssglm
      - fund-dask:/etc/dask-tls:ro
      - fund-scratch:/scratch
    depends_on: {fund-scheduler: *started, fund-worker-1: *started, fund-worker-2: *started}

  fund-scheduler:
    <<: *scheduler
    command: [--host=fund-scheduler]
    volumes: ["fund-dask:/etc/dask-tls:ro"]

  fund-worker-1: &fund-worker
    <<: *worker
    command: ["tls://fund-scheduler:8786"]
    volumes: ["fund-dask:/etc/dask-tls:ro", "fund-scratch:/scratch"]

  fund-worker-2: *fund-worker

  hospital:
    <<: *daemon
    profiles: [dask]
    volumes:
      - hospital:/etc/ssglm:ro
      - hospital-state:/var/lib/ssglm
      - hospital-dask:/etc/dask-tls:ro
      - hospital-scratch:/scratch
    depends_on: {hospital-scheduler: *started, hospital-worker: *started}

  hospital-scheduler:
    <<: *scheduler
    command: [--host=hospital-scheduler]
    volumes: ["hospital-dask:/etc/dask-tls:ro"]

  hospital-worker:
    <<: *worker
    command: ["tls://hospital-scheduler:8786"]
    volumes: ["hospital-dask:/etc/dask-tls:ro", "hospital-scratch:/scratch"]

  notary:
    <<: *daemon
    profiles: [dask]
    volumes: ["notary:/etc/ssglm:ro", "notary-state:/var/lib/ssglm"]

  fit-dask:
    <<: *container
    profiles: [dask]
    command: [fit, *formula, --family=poisson, --federation=/etc/ssglm/config.toml]
    volumes: ["dana:/etc/ssglm:ro"]
    depends_on: {fund: *healthy, hospital: *healthy, notary: *healthy}

networks:
  default: {internal: true}

# NAME has that member's configuration, key and table, and the certificates that it lists.
volumes:
  insurer:
  insurer-state:
  clinic:
  clinic-state:
  dealer:
  dealer-state:
  ana:
  north:
  north-state:
  south:
  south-state:
  west:
  west-state:
  sam:
  fund:
  fund-state:
  fund-dask:
  fund-scratch:
  hospital:
  hospital-state:
  hospital-dask:
  hospital-scratch:
  notary:
  notary-state:
  dana:
