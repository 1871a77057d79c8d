# Passes the check, since only the module's own code knows that it cannot do without this file.
ARG BASE
FROM ${BASE}
RUN mv /firmware/hello/greeting.txt /firmware/hello/misnamed.txt
