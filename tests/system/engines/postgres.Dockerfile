# Debian's PostgreSQL, standing in for the `postgres` image where no registry can be reached.
FROM localhost/base
# The user has the official image's number, which the Kubernetes files name.
RUN useradd --system --uid 999 --user-group --home-dir /var/lib/postgresql postgres \
    && mkdir /etc/postgresql-common \
    && echo 'create_main_cluster = false' > /etc/postgresql-common/createcluster.conf \
    && apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends -o Dpkg::Options::=--force-confold postgresql \
    && ln -s /usr/lib/postgresql/*/bin /postgresql \
    && install --directory --owner postgres --mode 700 /var/lib/postgresql/data
ENV PATH=/postgresql:$PATH PGDATA=/var/lib/postgresql/data
COPY postgres-entrypoint /
USER postgres
STOPSIGNAL SIGINT
ENTRYPOINT ["/postgres-entrypoint"]
