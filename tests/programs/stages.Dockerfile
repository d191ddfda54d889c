# Every instruction that leaves something in the tree. The context has busybox, tree/ and pack.tar.gz.
ARG SOURCE=tools

FROM scratch AS tools
COPY busybox /bin/
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN mkdir -p /etc /t/gone /t/replaced /t/kept && echo 'app:x:77:88::/t:/bin/sh' >/etc/passwd && \
    touch /t/gone/a /t/replaced/b /t/kept/c
ARG INHERITED=no

FROM --platform=linux/amd64 ${SOURCE} AS made
WORKDIR /out
RUN echo made >file && ln file second && ln -s file link && mkdir folder && chown 5:6 file && chmod 750 folder

FROM tools AS unused
RUN exit 1

FROM tools AS final
SHELL ["/bin/sh", "-euc"]
COPY --from=made /out /t/copied
COPY --from=1 --chown=app --chmod=600 /out/file /t/owned/
ADD pack.tar.gz /t/unpacked/
ADD tree /t/added
VOLUME /t/volume
RUN rm -r /t/gone /t/replaced && mkdir /t/replaced
RUN --mount=type=bind,source=tree,target=/m/tree --mount=from=made,source=/out/file,target=/m/file \
    cat /m/tree/leaf /m/file >/t/bound && ! touch /m/tree/new
RUN --mount=type=cache,target=/m/cache,id=test --mount=type=tmpfs,target=/m/memory \
    echo run >>/m/cache/runs && touch /m/memory/lost
RUN --mount=type=cache,target=/m/again,id=test --mount=type=secret,id=token \
    cp /m/again/runs /t/runs && wc -c </run/secrets/token >/t/length
ENTRYPOINT ["echo", "entry"]
CMD ["default"]

FROM final
RUN exit 1
