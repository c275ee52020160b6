# A server of exported models, with no torch. docs/deploying.md shows how to build and run it.
FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/zoo && /opt/zoo/bin/pip install --no-cache-dir './lite[images,serve]'

FROM python:3.11-slim
COPY --from=build /opt/zoo /opt/zoo
ENV PATH=/opt/zoo/bin:$PATH ZOO_HOME=/tmp/zoo
USER 65534:65534
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["zoo", "serve", "--host", "0.0.0.0"]
CMD ["/model"]
