services:
  main:
    image: task-python
    command: sleep infinity
    working_dir: /work
    environment:
      SHOP_URL: http://shop:8080
    volumes:
      - ./order.py:/work/order.py
    networks: [default, back]
    depends_on:
      shop:
        condition: service_healthy

  shop:
    image: task-python
    command: python3 /app/shop.py
    restart: unless-stopped
    user: nobody
    mem_limit: 128m
    environment:
      SHOP_NAME: ${SHOP_NAME:-A shop}
    volumes:
      - ./shop.py:/app/shop.py:ro
    networks: [back]
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://localhost:8080')"]
      interval: 1s
      retries: 60

networks:
  back:
    internal: true
