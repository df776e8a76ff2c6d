package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
	"github.com/kmsgateway/kms-gateway/internal/text"
	"github.com/kmsgateway/kms-gateway/policy"
)

// adminTimeout outlasts a reload, which probes every backend first.
const adminTimeout = time.Minute

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show a running gateway's phase, key_id, backends, and what it cannot read",
		Long: "Show a running gateway's phase, key_id, backends, and what it cannot read. No backend is called.\n\n" +
			"The exit status is 1 if the gateway does not answer, cannot serve, lacks a slot, " +
			"has an alarm, or has met data that it cannot read.",
		Example: `  kms-gatewayctl status --socket /var/run/kmsplugin/socket.sock
  kms-gatewayctl status --output json | jq -r .keyId`,
		Args: cobra.NoArgs,
	}
	socket, output := socketFlag(cmd), outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx, cancel := context.WithTimeout(cmd.Context(), adminTimeout)
		defer cancel()
		s, fields, err := readStatus(ctx, *socket)
		if err != nil {
			return failure{err}
		}
		err = show(cmd, output, fields, func(t *table, _ map[string]json.RawMessage) { describeStatus(t, s) })
		if faults := s.Faults(); err == nil && len(faults) > 0 {
			return failure{errors.New(strings.Join(faults, "; "))}
		}
		return err
	}
	return cmd
}

func describeExpiry(backend string, expiry time.Time) string {
	at, past := expiry.UTC().Format(time.RFC3339), ago(expiry)
	if past > 0 {
		return fmt.Sprintf("The credentials of %s EXPIRED at %s, %v ago", backend, at, past)
	}
	return fmt.Sprintf("The credentials of %s expire at %s, in %v", backend, at, -past)
}

func ago(t time.Time) time.Duration { return time.Since(t).Round(time.Second) }

// describeAge gives whole days, from two on.
func describeAge(created time.Time) string {
	age := ago(created)
	switch {
	case created.IsZero():
		return "no date"
	case age > 2*text.Day:
		age = age.Truncate(text.Day)
	}
	return text.FormatDuration(age)
}

// readStatus also returns the status as scripts read it, without what is only for the agent.
func readStatus(ctx context.Context, socket string) (s admin.Status, fields map[string]json.RawMessage, err error) {
	s, err = admin.GetStatus(ctx, socket)
	if err != nil {
		return nil, nil, err
	}
	shown := proto.CloneOf(s)
	shown.Header, shown.Callers, shown.LeaseLeft = nil, nil, nil
	data, err := protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(shown)
	if err == nil {
		err = json.Unmarshal(data, &fields)
	}
	delete(fields, "header")
	return s, fields, err
}

func describeStatus(t *table, s admin.Status) {
	t.row("Socket:", s.GetListen())
	t.row("Version:", s.GetVersion())
	t.row("Phase:", s.GetPhase())
	t.rowIf("Cannot serve:", s.GetError())
	t.rowIf("Reason:", s.GetReason())
	t.rowIf("Config:", s.GetConfigHash())
	t.row("Format:", s.GetFormat())
	t.row("key_id:", cmp.Or(s.GetKeyId(), "none"))
	if s.GetConfiguredSlots() > 0 {
		t.row("Slots:", fmt.Sprintf("%d of %d", s.GetSlots(), s.GetConfiguredSlots()))
		t.row("Lease left:", s.GetLeaseLeft().AsDuration().Truncate(time.Second).String())
		t.row("Known KEKs:", fmt.Sprintf("%d, of which %d are open", s.GetKnownKeys(), s.GetCachedKeys()))
	}
	if s.GetKekCreated() != nil {
		t.row("KEK age:", describeAge(s.GetKekCreated().AsTime()))
	}
	if s.GetNextTurn() != nil {
		t.row("Next turn:", s.GetNextTurn().AsTime().Format(time.RFC3339))
	}
	for _, d := range s.GetDirectories() {
		t.row(d.GetSetting()+":", d.GetPath()+", "+cmp.Or(d.GetProblem(), "in use"))
		t.rowIf("  at the start:", d.GetDamage())
	}
	if s.GetUnlearned() {
		t.row("Remembers:", "only KEKs opened since "+s.GetRemembersSince().AsTime().Format(time.RFC3339)+
			"; restart kube-apiserver once, so that the gateway learns the stored ones")
	}
	t.rowIf("Pending:", s.GetPending())
	describeBackends(t, s)
	for _, alarm := range s.GetAlarms() {
		t.row()
		t.row("ALARM: " + alarm.GetMessage())
	}
	for _, u := range s.GetUnreadable() {
		t.row()
		t.row(fmt.Sprintf("UNREADABLE: data under %s failed to open %d times, last %v ago: %s",
			u.GetKey(), u.GetCount(), ago(u.GetLastTime().AsTime()), u.GetCause()))
	}
}

func describeBackends(t *table, s admin.Status) {
	t.row()
	t.row("BACKEND", "TYPE", "HEALTH", "BREAKER", "SLOT", "IF DENIED", "PRINCIPAL", "KEY")
	for _, b := range s.GetBackends() {
		slot := "no"
		if b.GetHasSlot() {
			slot = "yes"
		} else if b.GetDecryptOnly() {
			slot = policy.Role(true, b.GetRetired())
		}
		t.row(b.GetName(), strings.TrimSpace(b.GetType()+" "+b.GetLocation()), b.GetHealth(), b.GetBreaker(), slot,
			cmp.Or(b.GetOnAccessDenied(), "-"), cmp.Or(b.GetPrincipal(), "-"), b.GetKey())
	}
	for _, b := range s.GetBackends() {
		name := strings.TrimSpace(b.GetName() + " " + b.GetLocation())
		if b.GetCredentialExpiry() != nil {
			t.row()
			t.row(describeExpiry(name, b.GetCredentialExpiry().AsTime()))
		}
		// A keyring that cannot serve has named each failing backend's error.
		if b.GetLastError() != "" && (s.GetError() == "" || b.GetProblem() == "") {
			t.row()
			since := ago(b.GetLastErrorTime().AsTime())
			t.row(fmt.Sprintf("Last error of %s, %v ago: %s", name, since, b.GetLastError()))
		}
	}
}
