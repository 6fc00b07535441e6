name: poolserve

x-hardened: &hardened
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  poolserve:
    <<: *hardened
    image: poolserve:cpu
    pull_policy: build
    build: {context: .., target: cpu}
    environment:
      POOLSERVE_INSECURE: "true" # Only this project's network and the host can reach it.
      POOLSERVE_WORKERS: ${POOLSERVE_WORKERS:-1}
      POOLSERVE_SOCKET_DIR: /run/poolserve
    volumes: ["sockets:/run/poolserve"]
    tmpfs: [/tmp]
    stop_grace_period: 30s # Longer than --grace-seconds.
    deploy:
      replicas: ${REPLICA_COUNT:-2}
      resources:
        limits: {memory: "${REPLICA_MEMORY:-4g}"}

  haproxy:
    <<: *hardened
    image: haproxy:2.6-alpine
    environment:
      PROXY_LISTEN: :50051
      NAMESERVER: 127.0.0.11:53 # Docker's embedded DNS server.
      REPLICAS: poolserve:50051
      REPLICA_STATUS_PORT: "9464"
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["127.0.0.1:50051:50051"]
    depends_on:
      poolserve: {condition: service_healthy}

  prometheus:
    <<: *hardened
    image: prom/prometheus:v2.53.4
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *hardened
    image: grafana/grafana:11.6.0
    environment:
      # Anonymous read-only access, with no account or password.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/poolserve.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    tmpfs: [/tmp]
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]

  loadtest:
    <<: *hardened
    restart: "no"
    profiles: [loadtest]
    build: {context: .., target: cpu}
    entrypoint: [poolserve, loadtest, "haproxy:50051"]
    command: [--workload, mixed, --concurrency, "1,8,32", --no-shared-memory]
    volumes: ["sockets:/run/poolserve"]
    tmpfs: [/tmp]
    depends_on: [haproxy]

volumes:
  sockets:
  metrics:
  grafana:
