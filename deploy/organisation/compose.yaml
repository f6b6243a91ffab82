# One organisation's member: a party, a dealer or an analyst. See docs/deploy.md for the steps.
#
# The file .env, beside this one, says which:
#
#   COMPOSE_PROFILES=party    or dealer; an analyst leaves it out
#   SSGLM_NAME=insurer        the `name` in the member's TOML file
#   SSGLM_USER=1000:1000      who owns the directories here; not root
name: ssglm

x-container: &container
  image: ${SSGLM_IMAGE:-ssglm}
  pull_policy: never  # Build it, or pull it yourself from a registry that you trust.
  # A secret keeps the owner and mode of its file, so only that owner can read the key.
  user: ${SSGLM_USER:?set it in .env to the UID and GID that own the key}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-daemon: &daemon
  <<: *container
  command: [serve, --config, /etc/ssglm/config.toml]
  secrets: [key]
  ports: ["${SSGLM_PORT:-7100}:7100"]
  restart: unless-stopped
  ulimits: {core: 0}  # A core dump would hold the key and the rows.
  healthcheck:
    test: [CMD, ssglm, health, --config, /etc/ssglm/config.toml]
    interval: 30s
    timeout: 10s
    start_period: 60s
  logging:
    driver: local  # It rotates.

# A missing directory is an error. Docker would otherwise make it, for root.
x-directory: &directory {type: bind, bind: {create_host_path: false}}
x-certificates: &certificates
  {<<: *directory, source: ./certificates, target: /certificates, read_only: true}
x-state: &state {<<: *directory, source: ./state, target: /var/lib/ssglm}

services:
  party:
    <<: *daemon
    profiles: [party]
    volumes:
      - {<<: *directory, source: ./party.toml, target: /etc/ssglm/config.toml, read_only: true}
      - {<<: *directory, source: ./data, target: /data, read_only: true}
      - *certificates
      - *state

  dealer:
    <<: *daemon
    profiles: [dealer]
    volumes:
      - {<<: *directory, source: ./dealer.toml, target: /etc/ssglm/config.toml, read_only: true}
      - *certificates
      - *state

  # docker compose run --rm analyst datasets --federation /etc/ssglm/config.toml
  analyst:
    <<: *container
    profiles: [tools]
    secrets: [key]
    working_dir: /results
    volumes:
      - {<<: *directory, source: ./analyst.toml, target: /etc/ssglm/config.toml, read_only: true}
      - {<<: *directory, source: ./results, target: /results}
      - *certificates

  # docker compose run --rm keys insurer --role party
  keys:
    <<: *container
    profiles: [tools]
    entrypoint: [ssglm, keys, --out, /keys]
    network_mode: none
    volumes:
      - {<<: *directory, source: ./keys, target: /keys}

secrets:
  key:
    file: ./keys/${SSGLM_NAME:?set it in .env to the name of this member}.key
