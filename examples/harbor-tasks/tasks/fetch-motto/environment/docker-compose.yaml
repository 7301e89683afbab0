# As in Harbor, `main` is built from the Dockerfile beside this file.
services:
  main:
    depends_on:
      site:
        condition: service_healthy
  site:
    image: busybox:1.37
    command: sh -c "mkdir -p /www && echo start once, fork often >/www/motto && exec httpd -f -p 8080 -h /www"
    mem_limit: 128m
    healthcheck:
      test: wget -qO /dev/null http://127.0.0.1:8080/motto
      interval: 1s
