package targets

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const unitStart = `[Unit]
Description=Kubernetes KMS gateway
Wants=network-online.target
After=network-online.target
Before=kubelet.service k3s.service rke2-server.service
StartLimitIntervalSec=0

[Service]
Type=notify
ExecReload=/bin/sh -c 'kill -HUP $MAINPID'
Restart=always
RestartSec=2
OOMScoreAdjust=-999
LimitCORE=0
CapabilityBoundingSet=
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=read-only
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
PrivateDevices=yes
LockPersonality=yes
MemoryDenyWriteExecute=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
`

// word quotes a text that has no control character as one word of a unit's setting.
func word(s string) string {
	return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`, "%", "%%").Replace(s) + `"`
}

// argument is word for a command line, where systemd also expands variables.
func argument(s string) string { return word(strings.ReplaceAll(s, "$", "$$")) }

// Systemd generates a unit that runs the gateway on the host.
func Systemd(o plan.Options) (plan.Output, error) {
	p, err := plan.New(o, plan.Layout{})
	if err != nil {
		return plan.Output{}, err
	}
	unit := []byte(unitStart)
	for _, k := range p.Config.Keyrings {
		if k.SocketGroup == "" {
			continue
		}
		if !regexp.MustCompile(`^\w[\w.-]*$`).MatchString(k.SocketGroup) {
			return plan.Output{}, fmt.Errorf("socketGroup %q cannot be named in a unit; give its number", k.SocketGroup)
		}
		// With no capabilities, a process can give a socket only to a group of its own.
		unit = fmt.Appendf(unit, "SupplementaryGroups=%s\n", k.SocketGroup)
	}
	if o.OTLPEndpoint != "" {
		unit = fmt.Appendf(unit, "Environment=%s\n", word("OTEL_EXPORTER_OTLP_ENDPOINT="+o.OTLPEndpoint))
	}
	for _, dir := range p.SocketDirs() {
		// RuntimeDirectory covers only /run, and removes a directory that a pod may have mounted.
		unit = fmt.Appendf(unit, "ExecStartPre=+/bin/mkdir -p %s\nReadWritePaths=%s\n", argument(dir), word("-"+dir))
	}
	for _, dir := range p.Directories() {
		// With StateDirectory or RuntimeDirectory, a full or read-only disk would stop the start.
		unit = fmt.Appendf(unit, "ExecStartPre=-+/bin/mkdir -p -m 0700 %s\nReadWritePaths=%s\n",
			argument(dir.Path), word("-"+dir.Path))
	}
	unit = fmt.Appendf(unit, "ExecStart=/usr/bin/kms-gateway %s\n\n[Install]\nWantedBy=multi-user.target\n",
		argument("--config="+plan.ConfigPath))
	files := []plan.File{
		p.ConfigFile, {Name: "kms-gateway.service", Purpose: "the unit; install in /etc/systemd/system", Data: unit},
	}
	return plan.Output{Files: slices.Concat(files, p.Steps), Notes: append(p.Notes,
		"Run 'systemctl daemon-reload && systemctl enable --now kms-gateway', "+
			"then give kube-apiserver --encryption-provider-config.",
	)}, nil
}
