FROM python:3.14-slim

# "[models]" adds torch, for a detect worker or an l1 with SAM.
ARG EXTRAS=""
COPY . /src
RUN pip install --no-cache-dir "/src${EXTRAS}" && rm -r /src && useradd --create-home trackbus

USER trackbus
WORKDIR /home/trackbus
ENV NUMBA_CACHE_DIR=/home/trackbus/numba
# Compiles the tracking core, so that workers start at once.
RUN mkdir .cache && trackbus run sim://1/0 --detector recorded --segmenter grabcut && rm -r out && mkdir out

ENTRYPOINT ["trackbus"]
