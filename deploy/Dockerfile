# The keepwarm proxy. Build it from the root of the repository:
#   docker build -f deploy/Dockerfile -t keepwarm .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m venv /opt/keepwarm && /opt/keepwarm/bin/pip install --no-cache-dir ".[all]"

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --no-create-home keepwarm \
    && install -d -o keepwarm -g keepwarm -m 700 /var/lib/keepwarm
COPY --from=build /opt/keepwarm /opt/keepwarm
ENV PATH=/opt/keepwarm/bin:$PATH KEEPWARM_HOME=/var/lib/keepwarm
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /var/lib/keepwarm
EXPOSE 7411
# http.client, unlike urllib, does not follow HTTP_PROXY.
HEALTHCHECK --start-period=20s CMD ["python", "-c", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 7411); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["keepwarm"]
# On this address the proxy refuses to start without KEEPWARM_PROXY__TOKEN.
CMD ["serve", "--host", "0.0.0.0"]
